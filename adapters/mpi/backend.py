"""Starting a job on MPI, and its communicators. MPI cannot be started twice, so mpi4py stops it at exit."""

from itertools import accumulate

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from .._errors import BackendUnavailableError, InvalidGroupError
from .._transport.backend import Backend, Bootstrap, Connection, GroupInfo, GroupSpec, NativeGroup
from .._waiting import Wait
from .transport import MpiTransfer, MpiTransport


def _duplicate_world(wait: Wait) -> MPI.Intracomm:
    """A communicator on which the program's own messages cannot appear."""
    comm, request = MPI.COMM_WORLD.Idup()
    wait(MpiTransfer([lambda: request], comm).ready)
    return comm


class MpiBootstrap(Bootstrap):
    def __init__(self, wait: Wait) -> None:
        self._comm = _duplicate_world(wait)
        self.rank = self._comm.rank
        self.size = self._comm.size

    def all_gather(self, mine: bytes, wait: Wait) -> list[bytes]:
        length, lengths = np.array([len(mine)]), np.empty(self.size, dtype=int)
        wait(MpiTransfer([lambda: self._comm.Iallgather(length, lengths)], (length, lengths)).ready)
        sizes = lengths.tolist()
        joined = bytearray(sum(sizes))
        wait(MpiTransfer([lambda: self._comm.Iallgatherv(mine, (joined, sizes))], (mine, joined)).ready)
        return [bytes(joined[end - size : end]) for end, size in zip(accumulate(sizes), sizes, strict=True)]

    def close(self, wait: Wait) -> None:
        self._comm.Free()


def ensure_started() -> None:
    if MPI.Is_finalized():
        raise BackendUnavailableError("init: MPI has been finalised, and cannot start again in this process.")
    if not MPI.Is_initialized():
        raise BackendUnavailableError(
            "init: mpi4py was told not to initialise MPI. Call MPI.Init_thread() before rankgroup.init()."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise BackendUnavailableError(
            "init: MPI was initialised without THREAD_MULTIPLE. Leave mpi4py.rc.thread_level and "
            "MPI4PY_RC_THREAD_LEVEL at 'multiple', on an MPI that is built with thread support."
        )


def abort_at_exit(status: int) -> None:
    """Finalize waits for every rank, so a rank that has failed would hang in it."""
    set_abort_status(status)


class MpiBackend(Backend):
    name = "mpi"
    creates_in_order = True

    def __init__(self, wait: Wait) -> None:
        self._parent = _duplicate_world(wait)
        self.rank = self._parent.rank
        self.size = self._parent.size

    def create_group(self, spec: GroupSpec, seconds: float) -> Connection:
        everyone = self._parent.Get_group()
        members = everyone.Incl(spec.members)
        try:
            comm = self._parent.Create_group(members)
        finally:
            members.Free()
            everyone.Free()
        needs_own = spec.has_native and comm.size < self.size
        native = MpiNativeGroup(comm.Dup()) if needs_own else NativeGroup(MPI.COMM_WORLD)
        return Connection(spec, MpiTransport(comm), native)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._parent.Free()


class MpiNativeGroup(NativeGroup):
    def close(self) -> None:
        if not MPI.Is_finalized() and self._group != MPI.COMM_NULL:  # the program may have freed it
            self._group.Free()


def read_group(candidate: object) -> GroupInfo | None:
    """For a `Comm` that the program has passed in."""
    if not isinstance(candidate, MPI.Comm):
        return None
    if candidate == MPI.COMM_NULL:  # which is also what a freed communicator becomes
        return GroupInfo(None, alive=False)
    if candidate.Is_inter():
        raise InvalidGroupError("an intercommunicator is two groups, not one; pass its Merge()")
    members, everyone = candidate.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        ranks = members.Translate_ranks(None, everyone)
    finally:
        members.Free()
        everyone.Free()
    return GroupInfo(ranks, alive=True, world=(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size))
