"""The transport on MPI, whose requests take no deadline and cannot be cancelled."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import repeat

import torch
from mpi4py import MPI

from .._transport.interface import PointToPointTransport, Traits, Transfer
from .._waiting import Wait, polled
from ..torch.lending import lent

SPIN = 0.002

in_flight: dict[object, object] = {}
"""Buffers that MPI may be using. Add them before starting a request. An abandoned request's are never freed."""

test_all = MPI.Request.Testall

_OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
_TYPES = {
    torch.uint8: MPI.BYTE,
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
}

# Seconds to spin in a bulk transfer. MPI makes progress only while it is polled, so sleeping would slow it down.
_TRANSFER_SPIN = 0.5

# Poll this many times before setting up a wait with a deadline. That is enough when the ranks arrive together.
_QUICK_POLLS = 30

_UNUSED_TAG = 32767  # a probe that finds a message makes no progress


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


class MpiTransport(PointToPointTransport):
    # Iallreduce takes twice as long as Allreduce, which cannot be given a deadline.
    traits = Traits(slow="all_reduce")

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._peers = [peer for peer in range(comm.size) if peer != comm.rank]
        self._inboxes = [memoryview(b"")] * comm.size
        self._latest: MpiTransfer | None = None  # of a collective
        self.make_progress = partial(comm.Iprobe, MPI.ANY_SOURCE, _UNUSED_TAG)

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        comm, inboxes = self._comm, self._inboxes
        in_flight[self] = messages  # not an `MpiTransfer`: this is the path of every small call
        requests = []
        for peer in self._peers:
            if len(inboxes[peer]) != capacity:
                inboxes[peer] = memoryview(bytearray(capacity))
            requests += [comm.Isend(messages[peer], peer), comm.Irecv(inboxes[peer], peer)]
        if not any(map(test_all, repeat(requests, _QUICK_POLLS))):
            wait(polled(partial(test_all, requests), spin=SPIN))
        del in_flight[self]
        return inboxes

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        with lent(receives, with_contents=False) as loans:
            starts = [partial(self._comm.Irecv, _typed(each), peer) for peer, each in enumerate(loans) if each.nbytes]
            starts += [partial(self._comm.Isend, _typed(each), peer) for peer, each in enumerate(sends) if each.nbytes]
            self._run(starts, (sends, loans), wait)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        is_root = root == self._comm.rank
        with nullcontext([buffer]) if is_root else lent([buffer], with_contents=False) as (loan,):
            self._run([lambda: self._comm.Ibcast(_typed(loan), root)], loan, wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        with lent([buffer], with_contents=True) as (loan,):
            self._run([lambda: self._comm.Iallreduce(MPI.IN_PLACE, _typed(loan), _OPS[op])], loan, wait)

    def isend(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, *, peer_is_ready: bool) -> Transfer:
        starts = [partial(self._comm.Isend, _typed(buffer), peer, tag) for buffer in buffers]
        return MpiTransfer(starts, buffers, _TRANSFER_SPIN if peer_is_ready else SPIN)

    def irecv(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, *, peer_is_ready: bool) -> Transfer:
        starts = [partial(self._comm.Irecv, _typed(buffer), peer, tag) for buffer in buffers]
        return MpiTransfer(starts, buffers, _TRANSFER_SPIN if peer_is_ready else SPIN)

    def await_abandoned(self, seconds: float) -> None:
        if self._latest and self._latest in in_flight:
            self._latest.ready(seconds)

    def close(self, *, broken: bool) -> None:
        # Leak a broken communicator: a new one could reuse its context id, and receive its unreceived messages.
        if not (broken or MPI.Is_finalized()):
            self._comm.Free()

    def _run(self, starts: Sequence[Callable[[], MPI.Request]], buffers: object, wait: Wait) -> None:
        self._latest = MpiTransfer(starts, buffers, _TRANSFER_SPIN)
        wait(self._latest.ready)


def _typed(tensor: torch.Tensor) -> tuple[MPI.buffer, MPI.Datatype]:
    # By address, because going through NumPy would forbid the tensor's storage ever to be resized.
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), _TYPES[tensor.dtype]
