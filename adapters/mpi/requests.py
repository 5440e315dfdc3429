"""Waiting for MPI requests, which take no deadline and cannot be withdrawn."""

from __future__ import annotations

from collections.abc import Sequence

from mpi4py import MPI

from .._base.waiting import Wait, polled

SPIN = 0.002

# MPI may still write to the buffers of a request that we gave up on.
_abandoned: list[object] = []


def finish(requests: Sequence[MPI.Request], buffers: object, wait: Wait, *, spin: float = SPIN) -> None:
    try:
        wait(polled(lambda: MPI.Request.Testall(requests), spin=spin))
    except BaseException:
        _abandoned.append((requests, buffers))
        raise
