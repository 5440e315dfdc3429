"""Bootstrapping through MPI."""

from __future__ import annotations

from itertools import accumulate

import numpy as np
from mpi4py import MPI

from .._transport.backend import Bootstrap
from .._waiting import Wait
from .requests import run


def duplicate_world(wait: Wait) -> MPI.Intracomm:
    """A communicator on which the program's own messages cannot appear."""
    comm, request = MPI.COMM_WORLD.Idup()
    run(lambda: request, comm, wait)
    return comm


class MpiBootstrap(Bootstrap):
    def __init__(self, wait: Wait) -> None:
        self._comm = duplicate_world(wait)
        self.rank = self._comm.rank
        self.size = self._comm.size

    def all_gather(self, mine: bytes, wait: Wait) -> list[bytes]:
        length, lengths = np.array([len(mine)]), np.empty(self.size, dtype=int)
        run(lambda: self._comm.Iallgather(length, lengths), (length, lengths), wait)
        sizes = lengths.tolist()
        joined = bytearray(sum(sizes))
        run(lambda: self._comm.Iallgatherv(mine, (joined, sizes)), (mine, joined), wait)
        return [bytes(joined[end - size : end]) for end, size in zip(accumulate(sizes), sizes, strict=True)]

    def close(self, wait: Wait) -> None:
        self._comm.Free()
