"""Horovod's static and dynamic process sets."""

from __future__ import annotations

from collections.abc import Sequence

import horovod.torch as hvd

from .._base.backend import Backend, Blueprint, Channel, Members
from .._base.launcher import Launch
from . import engine, rendezvous
from .channel import HorovodChannel


class HorovodBackend(Backend):
    """Takes over a running Horovod: the program's if `borrowed`, else one started in dynamic mode."""

    name = "horovod"
    makes_in_order = True
    makes_everywhere = True

    def __init__(self, launch: Launch, groups: Sequence[Members] | None, stand_in: Backend, *, borrowed: bool) -> None:
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.stand_in: Backend = stand_in
        self._borrowed = borrowed
        if borrowed:
            self.subgroup_warning = (
                "Horovod names an unnamed operation by a counter that calls on a subgroup advance on its "
                "members alone, so the next unnamed one can hang or mix up tensors. "
                "Pass name= to each of the program's own hvd.* operations."
            )
        elif groups is not None:
            # Static sets are given at the start, and Horovod aborts if they differ between ranks.
            # Now they are known not to.
            engine.stop()
            engine.start(launch, [members for members in groups if len(members) < self.size])
            rendezvous.clear()
        self._existing = engine.process_sets()
        if not engine.is_dynamic():
            self.fixed_groups = sorted(self._existing)

    def make(self, blueprint: Blueprint, seconds: float) -> Channel:
        existing = self._existing.get(blueprint.members)
        process_set = hvd.add_process_set(blueprint.members) if existing is None else existing
        return HorovodChannel(process_set, blueprint, owned=existing is None)

    def close(self) -> None:
        self.stand_in.close()
        if not self._borrowed:
            engine.stop()
