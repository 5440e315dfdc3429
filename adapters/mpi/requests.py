"""Waiting for MPI requests, which take no deadline and cannot be cancelled."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from mpi4py import MPI

from .._waiting import Wait, polled

SPIN = 0.002

in_flight: dict[object, object] = {}
"""Buffers that MPI may be using. Add them before starting a request. An abandoned request's are never freed."""

test_all = MPI.Request.Testall


class MpiTransfer:
    def __init__(self, starts: Iterable[Callable[[], MPI.Request]], buffers: object, spin: float = SPIN) -> None:
        in_flight[self] = buffers
        self._requests = [start() for start in starts]
        self._ready = polled(partial(test_all, self._requests), spin=spin)

    def ready(self, seconds: float) -> bool:
        if is_done := self._ready(seconds):
            del in_flight[self]
        return is_done

    def finish(self) -> None:
        MPI.Request.Waitall(self._requests)
        del in_flight[self]


def run(start: Callable[[], MPI.Request], buffers: object, wait: Wait) -> None:
    wait(MpiTransfer([start], buffers).ready)
