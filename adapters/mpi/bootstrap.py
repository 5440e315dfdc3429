"""First contact through MPI."""

from __future__ import annotations

from itertools import accumulate

import numpy as np
from mpi4py import MPI

from .._base.backend import Bootstrap
from .._base.waiting import Wait
from .requests import finish


def duplicate_world(wait: Wait) -> MPI.Intracomm:
    """A communicator on which the program's own messages cannot appear."""
    comm, request = MPI.COMM_WORLD.Idup()
    finish([request], comm, wait)
    return comm


class MpiBootstrap(Bootstrap):
    def __init__(self, wait: Wait) -> None:
        self._comm = duplicate_world(wait)
        self.rank = self._comm.rank
        self.size = self._comm.size

    def share(self, mine: bytes, wait: Wait) -> list[bytes]:
        length, lengths = np.array([len(mine)]), np.empty(self.size, dtype=int)
        finish([self._comm.Iallgather(length, lengths)], (length, lengths), wait)
        sizes = lengths.tolist()
        joined = bytearray(sum(sizes))
        finish([self._comm.Iallgatherv(mine, (joined, sizes))], (mine, joined), wait)
        return [bytes(joined[end - size : end]) for end, size in zip(accumulate(sizes), sizes, strict=True)]

    def close(self, wait: Wait) -> None:
        self._comm.Free()
