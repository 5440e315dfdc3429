"""The transport on Gloo."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import accumulate, chain

import torch
import torch.distributed as dist

from .._signals import reraise_if_from_handler
from .._thread_pool import JOIN_SECONDS
from .._transport import buffers
from .._transport.backend import GroupSpec
from .._transport.interface import CPU, PointToPointTransport, Traits, Transfer
from .._waiting import Deadline, Ready, Wait, to_timedelta
from . import private
from .engine import GlooTransfer, all_reduce_options, all_to_all_options, broadcast_options, cut_connections, destroy
from .store import GroupStore


class TorchTransport(PointToPointTransport):
    traits = Traits(chunks_per_reduce=16)

    def __init__(self, store: GroupStore, spec: GroupSpec, rank: int, gloo: private.Engine, timeout: timedelta) -> None:
        self._timeout = timeout
        self._store = store  # torch keeps only its C++ part alive
        self._position = spec.members.index(rank)
        self._size = len(spec.members)
        self._gloo = gloo
        self._transfers: set[GlooTransfer] = set()
        self._capacity = 0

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
            self._inbox, buffers.from_bytes(outbox), self._room, sizes, all_to_all_options()
        )
        wait(_gloo_ready(work))
        return self._slots

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        if self._size > 2:  # direct sends need no packing, and skip the pairs that have no data
            receiving = (self._gloo.recv([each], peer, 0) for peer, each in enumerate(receives) if each.nbytes)
            sending = (self._gloo.send([each], peer, 0) for peer, each in enumerate(sends) if each.nbytes)
            wait(self._start(chain(receiving, sending)).ready)
            return
        wanted = [each for each in receives if each.numel()]
        outbox = buffers.packed([each for each in sends if each.numel()], CPU)
        inbox = buffers.buffer_for(wanted, CPU)
        sizes = [each.nbytes for each in receives], [each.nbytes for each in sends]
        wait(_gloo_ready(self._gloo.alltoall_base(inbox, outbox, *sizes, all_to_all_options())))
        buffers.unpack(inbox, wanted)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        wait(_gloo_ready(self._gloo.broadcast([buffer], broadcast_options(root))))

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        wait(_gloo_ready(self._gloo.allreduce([buffer], all_reduce_options(op))))

    def isend(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, *, peer_is_ready: bool) -> Transfer:
        return self._start(self._gloo.send([buffer], peer, tag) for buffer in buffers)

    def irecv(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, *, peer_is_ready: bool) -> Transfer:
        return self._start(self._gloo.recv([buffer], peer, tag) for buffer in buffers)

    def close(self, *, broken: bool) -> None:
        if broken:
            cut_connections(self._gloo)
        deadline = Deadline(JOIN_SECONDS)
        for transfer in self._transfers.copy():
            if transfer.waiter:
                transfer.waiter.wait(deadline.remaining)
        self._transfers.clear()
        engines = [self._gloo]
        del self._gloo, self._store
        if broken:
            destroy(engines)

    def _start(self, works: Iterable[dist.Work]) -> Transfer:
        return GlooTransfer(works, self._transfers, self._timeout)


def _gloo_ready(work: dist.Work) -> Ready:
    def ready(seconds: float) -> bool:
        try:
            return work.wait(to_timedelta(seconds))
        except RuntimeError as error:
            reraise_if_from_handler(error)
            # Either this wait timed out, which does a collective no harm, or the collective failed.
            return work.is_completed() and work.wait()

    return ready
