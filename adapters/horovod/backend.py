"""Starting a job on Horovod, with static or dynamic process sets."""

import os
from collections.abc import Sequence

import horovod.torch as hvd

from .._membership.launcher import Launch
from .._transport import buffers
from .._transport.backend import Backend, Bootstrap, Connection, GroupSpec, Members
from .._waiting import Wait
from . import engine
from .engine import SharedProcessSet, all_to_all
from .launcher import has_server, request
from .transport import HorovodTransport


class HorovodBootstrap(Bootstrap):
    def __init__(self) -> None:
        self.rank = hvd.rank()
        self.size = hvd.size()
        clear_rendezvous()

    def all_gather(self, mine: bytes, wait: Wait) -> list[bytes]:
        # An all-to-all, since it also says how long each part is.
        copies = buffers.from_bytes(bytearray(mine * self.size))
        joined, lengths = all_to_all(copies, [len(mine)] * self.size, "rankgroup.init", hvd.global_process_set, wait)
        return [part.numpy().tobytes() for part in joined.split_with_sizes(lengths)]

    def close(self, wait: Wait) -> None:
        pass


class HorovodBackend(Backend):
    """Takes over a running Horovod: the program's if `borrowed`, else one started in dynamic mode."""

    name = "horovod"
    staging_reason = 'the backend is "horovod". To use NCCL, start the job with torchrun or mpirun.'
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
            clear_rendezvous()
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


def clear_rendezvous() -> None:
    """Every rank calls it after a start, with a collective between this and the next start.

    horovodrun's Gloo rendezvous server clears a scope once every rank has signed off from it, but then forgets the
    sign-offs from all other scopes too. So addresses may stay behind, and the next start connects to them and aborts.
    """
    if not (has_server() and hvd.gloo_enabled()):
        return
    for path in (
        f"/global/{hvd.rank()}",
        f"/local_{os.environ.get('HOROVOD_HOSTNAME', 'localhost')}/{hvd.local_rank()}",
        f"/cross_{hvd.local_rank()}/{hvd.cross_rank()}",
    ):
        while request("GET", path) is not None and request("DELETE", path) is not None:
            pass  # each DELETE is one more sign-off
