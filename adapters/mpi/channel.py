"""The primitives on MPI."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mpi4py import MPI

from .._base.backend import DirectChannel
from .._base.waiting import Wait
from .requests import SPIN, finish

_OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
_TYPES = {
    torch.uint8: MPI.BYTE,
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
}

# Data moves only while it is polled, and by then the peers have arrived, so napping would be all loss.
_TRANSFER_SPIN = 0.5


class MpiChannel(DirectChannel):
    is_slow_to_reduce = True  # Iallreduce takes twice as long as Allreduce, which could not be given up

    def __init__(self, comm: MPI.Intracomm, native: MPI.Intracomm) -> None:
        self._comm = comm
        self._native = native
        self._peers = [peer for peer in range(comm.size) if peer != comm.rank]
        self._inboxes = [memoryview(b"")] * comm.size

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        requests = []
        for peer in self._peers:
            if len(self._inboxes[peer]) != capacity:
                self._inboxes[peer] = memoryview(bytearray(capacity))
            requests.append(self._comm.Irecv(self._inboxes[peer], peer))
            requests.append(self._comm.Isend(messages[peer], peer))
        finish(requests, (messages, self._inboxes), wait)
        return self._inboxes

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        requests = [self._comm.Irecv(_typed(receives[peer]), peer) for peer in self._peers if len(receives[peer])]
        requests += [self._comm.Isend(_typed(sends[peer]), peer) for peer in self._peers if len(sends[peer])]
        finish(requests, (sends, receives), wait, spin=_TRANSFER_SPIN)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        finish([self._comm.Ibcast(_typed(buffer), root)], buffer, wait, spin=_TRANSFER_SPIN)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        finish([self._comm.Iallreduce(MPI.IN_PLACE, _typed(buffer), _OPS[op])], buffer, wait, spin=_TRANSFER_SPIN)

    def send(self, messages: Sequence[torch.Tensor], peer: int, tag: int, wait: Wait, *, expected: bool) -> None:
        requests = [self._comm.Issend(_typed(message), peer, tag) for message in messages]
        finish(requests, messages, wait, spin=_TRANSFER_SPIN if expected else SPIN)

    def receive(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, wait: Wait, *, expected: bool) -> None:
        requests = [self._comm.Irecv(_typed(buffer), peer, tag) for buffer in buffers]
        finish(requests, buffers, wait, spin=_TRANSFER_SPIN if expected else SPIN)

    def native(self) -> MPI.Intracomm:
        return self._native

    def close(self, *, broken: bool) -> None:
        if MPI.Is_finalized():
            return
        if self._native not in (MPI.COMM_WORLD, MPI.COMM_NULL):
            self._native.Free()
        # A new communicator could inherit a freed one's identity, and with it the messages that nobody received.
        if not broken:
            self._comm.Free()


def _typed(tensor: torch.Tensor) -> tuple[MPI.buffer, MPI.Datatype]:
    # By address: going through NumPy would forbid the tensor's storage ever to be resized.
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), _TYPES[tensor.dtype]
