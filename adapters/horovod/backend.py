"""Horovod's static and dynamic process sets."""

from __future__ import annotations

from collections.abc import Sequence

import horovod.torch as hvd

from .._membership.launcher import Launch
from .._transport.backend import Backend, Connection, GroupSpec, Members
from . import engine, rendezvous
from .native_group import SharedProcessSet
from .transport import HorovodTransport


class HorovodBackend(Backend):
    """Takes over a running Horovod: the program's if `borrowed`, else one started in dynamic mode."""

    name = "horovod"
    staging_reason = 'the backend is "horovod". To use NCCL, pass backend="torch" to init, under torchrun or mpirun.'
    creates_in_order = True
    creates_on_all_ranks = True

    def __init__(self, launch: Launch, groups: Sequence[Members] | None, fallback: Backend, *, borrowed: bool) -> None:
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.fallback: Backend = fallback
        self._borrowed = borrowed
        if borrowed:
            self.subgroup_warning = (
                "Horovod names an unnamed operation by a counter that calls on a subgroup advance on its "
                "members alone, so the next unnamed one can hang or mix up tensors. "
                "Pass name= to each of the program's own hvd.* operations."
            )
        elif groups is not None:
            # Horovod takes static sets only at its start, and aborts if they differ between ranks.
            # So it first ran in dynamic mode, for the ranks to compare them.
            engine.stop()
            engine.start(launch, [members for members in groups if len(members) < self.size])
            rendezvous.clear()
        self._sets: dict[Members, SharedProcessSet] = {}
        for members, existing in engine.process_sets().items():
            self._sets[members] = SharedProcessSet(members, self._sets, existing)
        if not engine.is_dynamic():
            self.fixed_groups = sorted(self._sets)

    def descriptors_needed(self, group_size: int) -> int:
        return engine.descriptors_for_gloo(group_size) if hvd.gloo_enabled() else 0

    def create_group(self, spec: GroupSpec, seconds: float) -> Connection:
        if spec.members not in self._sets:
            self._sets[spec.members] = SharedProcessSet(spec.members, self._sets)
        process_set = self._sets[spec.members]
        process_set.users += 1
        return Connection(spec, HorovodTransport(process_set.get(), spec), process_set)

    def close(self) -> None:
        self.fallback.close()
        if not self._borrowed:
            engine.stop()
