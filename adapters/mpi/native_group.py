"""mpi4py's `Comm`: the one that `Group.native` returns, and those that a program passes in."""

from __future__ import annotations

from mpi4py import MPI

from .._errors import InvalidGroupError
from .._transport.backend import GroupInfo, NativeGroup


class MpiNativeGroup(NativeGroup):
    def close(self) -> None:
        if not MPI.Is_finalized() and self._group != MPI.COMM_NULL:  # the program may have freed it
            self._group.Free()


def read_group(candidate: object) -> GroupInfo | None:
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
