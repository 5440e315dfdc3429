"""The primitives on Gloo and NCCL."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate, chain
from typing import Any

import torch
import torch.distributed as dist

from .._base import buffers
from .._base.backend import CPU, TAGS, Blueprint, DirectChannel
from .._base.waiting import FOREVER, Ready, Wait, polled, to_timedelta
from . import private
from .waiters import Waiters

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
_UUID_LENGTH = 36


class TorchChannel(DirectChannel):
    """Has contexts of its own, since our calls run on other threads than the program's calls on `native`."""

    chunks_at_once = 16

    def __init__(
        self,
        store: dist.Store,
        blueprint: Blueprint,
        rank: int,
        is_world: bool,
        to_connect: timedelta,
        native_timeout: timedelta,
    ) -> None:
        self._store = store
        self._waiters = Waiters(native_timeout)
        self._identity = (blueprint.members, rank, blueprint.name)
        self._position = blueprint.members.index(rank)
        self._size = len(blueprint.members)
        self._native_timeout = native_timeout
        self._native: dist.ProcessGroup | None = None
        # Connected now, while the members are here, so that reading `native` later needs no peer.
        needs_native = blueprint.has_native and not is_world
        self._native_gloo = private.gloo(self._keys("native"), *self._identity, to_connect) if needs_native else None
        self._gloo = private.gloo(self._keys("gloo"), *self._identity, to_connect, beside=self._native_gloo)
        self._nccl: private.Engine = None
        self._carrier: torch.device | None = None
        self._capacity = 0
        self._all_to_all_options = _unlimited(dist.AllToAllOptions())
        self._registrations = 0

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        # Gloo's all-to-all is direct sends, which may be shorter than their receives. Bare sends would
        # do too, but a wait on one cannot be left without closing the connections.
        room = [capacity] * self._size
        room[self._position] = 0
        if capacity != self._capacity:
            inbox = memoryview(bytearray(sum(room)))
            self._capacity, self._inbox = capacity, buffers.from_bytes(inbox)
            self._slots = [inbox[end - size : end] for end, size in zip(accumulate(room), room, strict=True)]
        outbox = messages[1 - self._position] if self._size == 2 else bytearray().join(messages)
        self._all_to_all(buffers.from_bytes(outbox), [*map(len, messages)], self._inbox, room, wait)
        return self._slots

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        device = sends[0].device
        if device == CPU and self._size > 2:  # from and to where they lie, and only between those that have any
            receiving = (self._gloo.recv([each], peer, 0) for peer, each in enumerate(receives) if each.nbytes)
            sending = (self._gloo.send([each], peer, 0) for peer, each in enumerate(sends) if each.nbytes)
            wait(self._waiters.watch(chain(receiving, sending)))
            return
        wanted = [each for each in receives if each.numel()]
        outbox = buffers.packed([each for each in sends if each.numel()], device)
        inbox = buffers.window(wanted, device)
        self._all_to_all(outbox, [len(each) for each in sends], inbox, [len(each) for each in receives], wait)
        buffers.unpack(inbox, wanted)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        options = _unlimited(dist.BroadcastOptions())
        options.rootRank = root
        self._finish(self._engine(buffer).broadcast([buffer], options), buffer, wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        options = _unlimited(dist.AllreduceOptions())
        options.reduceOp = _OPS[op]
        self._finish(self._engine(buffer).allreduce([buffer], options), buffer, wait)

    def send(self, messages: Sequence[torch.Tensor], peer: int, tag: int, wait: Wait, *, expected: bool) -> None:
        wait(self._waiters.watch(self._gloo.send([message], peer, tag) for message in messages))

    def receive(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, wait: Wait, *, expected: bool) -> None:
        wait(self._waiters.watch(self._gloo.recv([buffer], peer, tag) for buffer in buffers))

    def carrier(self, own: torch.device, wait: Wait) -> torch.device:
        if self._carrier is None:
            self._carrier = CPU
            if self._each_has_own_gpu(own, wait):
                self._nccl = private.nccl(self._keys("nccl"), *self._identity, FOREVER)
                self._carrier = own
        return self._carrier

    def native(self) -> Any:
        if self._native_gloo is None:
            return dist.group.WORLD
        # Not sooner: each registered group changes the names that torch gives to the program's own.
        if self._native is None or not private.is_registered(self._native):
            self._registrations += 1  # NCCL must not find an earlier one's keys
            store = self._keys(f"registered{self._registrations}")
            self._native = private.register(store, *self._identity, self._native_timeout, self._native_gloo)
        return self._native

    def close(self, *, broken: bool) -> None:
        if self._native is not None:
            private.unregister(self._native)
        if self._nccl is not None:
            self._nccl.abort() if broken else self._nccl.shutdown()
        if broken:
            self._cut_connections()
        self._waiters.stop()
        del self._gloo, self._nccl, self._native, self._native_gloo, self._store

    def _keys(self, prefix: str) -> dist.Store:
        return dist.PrefixStore(prefix, self._store)

    def _engine(self, buffer: torch.Tensor) -> private.Engine:
        return self._gloo if buffer.is_cpu else self._nccl

    def _all_to_all(
        self, outbox: torch.Tensor, sent: list[int], inbox: torch.Tensor, received: list[int], wait: Wait
    ) -> None:
        work = self._engine(inbox).alltoall_base(inbox, outbox, received, sent, self._all_to_all_options)
        self._finish(work, inbox, wait)

    def _finish(self, work: dist.Work, buffer: torch.Tensor, wait: Wait) -> None:
        if buffer.is_cpu:
            wait(_gloo_ready(work))
        else:
            wait(polled(work.is_completed, spin=0.001))
            work.wait()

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
        """Fail whatever was abandoned, for which Gloo's destructor or a waiter would otherwise wait."""
        # A receive that times out closes every connection of its context. It fails early for a peer
        # that has gone, and then closes nothing, so try them all.
        for peer in range(self._size):
            if peer != self._position:
                with contextlib.suppress(RuntimeError):
                    self._gloo.recv([torch.empty(1, device=CPU)], peer, TAGS.stop).wait(to_timedelta(0))


def _unlimited(options: Any) -> Any:
    options.timeout = FOREVER
    return options


def _gloo_ready(work: dist.Work) -> Ready:
    def ready(seconds: float) -> bool:
        try:
            return work.wait(to_timedelta(seconds))
        except RuntimeError:
            # Either this wait ran out, which leaves a collective unharmed, or the collective failed.
            return work.is_completed() and work.wait()

    return ready
