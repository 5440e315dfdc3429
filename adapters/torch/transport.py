"""The transport on Gloo, and on NCCL for GPU tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import accumulate, chain
from typing import Any

import torch
import torch.distributed as dist

from .._concurrency.thread_pool import JOIN_SECONDS
from .._concurrency.waiting import FOREVER, Deadline, Ready, Wait, polled, to_timedelta
from .._environment.signals import reraise_if_from_handler
from .._transport import buffers
from .._transport.backend import GroupSpec
from .._transport.interface import CPU, PointToPointTransport, Transfer
from . import private
from .group_store import GroupStore
from .transfer import GlooTransfer

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
_UUID_LENGTH = 36
_UNUSED_TAG = 1 << 15


class TorchTransport(PointToPointTransport):
    chunks_per_reduce = 16

    def __init__(self, store: GroupStore, spec: GroupSpec, rank: int, gloo: private.Engine, timeout: timedelta) -> None:
        self._timeout = timeout
        self._store = store
        self._identity = (spec.members, rank, spec.name)
        self._position = spec.members.index(rank)
        self._size = len(spec.members)
        self._gloo = gloo
        self._nccl: private.Engine = None
        self._staging_device: torch.device | None = None
        self._transfers: set[GlooTransfer] = set()
        self._capacity = 0
        self._all_to_all_options = _without_timeout(dist.AllToAllOptions())

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        # Gloo's all-to-all consists of direct sends, which may be shorter than their receives.
        # Unlike a wait on a bare send, a wait on it can time out without closing the connections.
        me = self._position
        if capacity != self._capacity:
            self._room = [0 if member == me else capacity for member in range(self._size)]
            inbox = memoryview(bytearray(sum(self._room)))
            self._slots = [inbox[end - n : end] for end, n in zip(accumulate(self._room), self._room, strict=True)]
            self._capacity, self._inbox = capacity, buffers.from_bytes(inbox)
        sizes = [*map(len, messages)]
        sizes[me] = 0
        outbox = messages[1 - me] if self._size == 2 else bytearray().join([*messages[:me], *messages[me + 1 :]])
        work = self._gloo.alltoall_base(
            self._inbox, buffers.from_bytes(outbox), self._room, sizes, self._all_to_all_options
        )
        wait(_gloo_ready(work))
        return self._slots

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        device = sends[0].device
        if device == CPU and self._size > 2:  # direct sends need no packing, and skip the pairs that have no data
            receiving = (self._gloo.recv([each], peer, 0) for peer, each in enumerate(receives) if each.nbytes)
            sending = (self._gloo.send([each], peer, 0) for peer, each in enumerate(sends) if each.nbytes)
            wait(self._start(chain(receiving, sending)).ready)
            return
        wanted = [each for each in receives if each.numel()]
        outbox = buffers.packed([each for each in sends if each.numel()], device)
        inbox = buffers.buffer_for(wanted, device)
        sizes = [each.nbytes for each in receives], [each.nbytes for each in sends]
        _finish(self._engine(inbox).alltoall_base(inbox, outbox, *sizes, self._all_to_all_options), inbox, wait)
        buffers.unpack(inbox, wanted)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        options = _without_timeout(dist.BroadcastOptions())
        options.rootRank = root
        _finish(self._engine(buffer).broadcast([buffer], options), buffer, wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        options = _without_timeout(dist.AllreduceOptions())
        options.reduceOp = _OPS[op]
        _finish(self._engine(buffer).allreduce([buffer], options), buffer, wait)

    def isend(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, *, peer_is_ready: bool) -> Transfer:
        return self._start(self._gloo.send([buffer], peer, tag) for buffer in buffers)

    def irecv(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, *, peer_is_ready: bool) -> Transfer:
        return self._start(self._gloo.recv([buffer], peer, tag) for buffer in buffers)

    def staging_device(self, own: torch.device, wait: Wait) -> torch.device:
        if self._staging_device is None:
            self._staging_device = CPU
            if self._each_has_own_gpu(own, wait):
                self._nccl = private.nccl(self._store.dedicated("nccl"), *self._identity, FOREVER)
                self._staging_device = own
        return self._staging_device

    def close(self, *, broken: bool) -> None:
        if self._nccl is not None:
            private.close_nccl(self._nccl, broken=broken)
        if broken:
            self._cut_connections()
        deadline = Deadline(JOIN_SECONDS)
        for transfer in self._transfers.copy():
            if transfer.waiter:
                transfer.waiter.wait(deadline.remaining)
        self._transfers.clear()
        del self._gloo, self._nccl, self._store

    def _start(self, works: Iterable[dist.Work]) -> Transfer:
        return GlooTransfer(works, self._transfers, self._timeout)

    def _engine(self, buffer: torch.Tensor) -> private.Engine:
        return self._gloo if buffer.is_cpu else self._nccl

    def _each_has_own_gpu(self, gpu: torch.device, wait: Wait) -> bool:
        """NCCL refuses two ranks on one GPU."""
        blank = bytes(_UUID_LENGTH)
        mine = str(torch.cuda.get_device_properties(gpu).uuid).encode() if private.has_nccl() else blank
        own = torch.tensor(list(mine.ljust(_UUID_LENGTH)[-_UUID_LENGTH:]), dtype=torch.int32, device=CPU)
        table = own.new_zeros(self._size, _UUID_LENGTH)
        table[self._position] = own
        self.all_reduce(table.view(-1), "sum", wait)
        uuids = {bytes(row) for row in table.tolist()}
        return len(uuids) == self._size and blank not in uuids

    def _cut_connections(self) -> None:
        """Make abandoned transfers fail. Gloo's destructor, or a helper thread, would otherwise wait for them."""
        # A receive that times out closes every connection of its context. One from a peer that has gone
        # fails early and closes nothing, so try every peer.
        for peer in range(self._size):
            if peer != self._position:
                with contextlib.suppress(RuntimeError):
                    self._gloo.recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG).wait(to_timedelta(0))


def _without_timeout(options: Any) -> Any:
    options.timeout = FOREVER
    return options


def _finish(work: dist.Work, buffer: torch.Tensor, wait: Wait) -> None:
    if buffer.is_cpu:
        wait(_gloo_ready(work))
    else:
        wait(polled(work.is_completed, spin=0.001))
        work.wait()


def _gloo_ready(work: dist.Work) -> Ready:
    def ready(seconds: float) -> bool:
        try:
            return work.wait(to_timedelta(seconds))
        except RuntimeError as error:
            reraise_if_from_handler(error)
            # Either this wait timed out, which does a collective no harm, or the collective failed.
            return work.is_completed() and work.wait()

    return ready
