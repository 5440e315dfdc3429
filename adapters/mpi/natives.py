"""Reading mpi4py's own objects where a program passes them to us."""

from __future__ import annotations

from mpi4py import MPI

from .._base.backend import NativeGroup
from .._base.errors import InvalidGroupError


def read_group(candidate: object) -> NativeGroup | None:
    if not isinstance(candidate, MPI.Comm):
        return None
    if candidate == MPI.COMM_NULL:  # which is also what a freed communicator becomes
        return NativeGroup(None, alive=False)
    if candidate.Is_inter():
        raise InvalidGroupError("an intercommunicator is two groups, not one; pass its Merge()")
    members, everyone = candidate.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        ranks = members.Translate_ranks(None, everyone)
    finally:
        members.Free()
        everyone.Free()
    return NativeGroup(ranks, alive=True, world=(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size))
