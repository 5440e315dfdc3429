"""Starting, borrowing and stopping torch.distributed."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable

import torch.distributed as dist

from .._base.backend import Backend, Blueprint, Channel
from .._base.waiting import to_timedelta
from . import private
from .channel import TorchChannel


def running_world() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def connect_to_running_world() -> dist.Store:
    return dist.PrefixStore("rankgroup", private.connect_to_default_store())


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, rank: int, size: int, connect: Callable[[], dist.Store], timeout: float) -> None:
        self._connect = connect
        self._idle_clients: list[dist.Store] = []
        self._timeout = to_timedelta(timeout)
        self._started: Callable[[], object] | None = None
        if running_world() is None:
            self._start(rank, size)
        self.rank = rank
        self.size = size

    def make(self, blueprint: Blueprint, seconds: float) -> Channel:
        # Connecting to the peers blocks the client, so makings on different threads cannot share one.
        # But a new client costs a DNS query, so they are reused.
        try:
            client = self._idle_clients.pop()
        except IndexError:
            client = self._connect()
        store, is_world = dist.PrefixStore(blueprint.key, client), len(blueprint.members) == self.size
        channel = TorchChannel(store, blueprint, self.rank, is_world, to_timedelta(seconds), self._timeout)
        self._idle_clients.append(client)
        return channel

    def close(self) -> None:
        self._idle_clients.clear()
        if self._started and (world := self._started()) is not None and world is running_world():
            dist.destroy_process_group()

    def _start(self, rank: int, size: int) -> None:
        store = dist.PrefixStore("world", self._connect())
        store.set_timeout(self._timeout)
        hook = sys.excepthook
        dist.init_process_group(
            private.backend_string(), store=store, rank=rank, world_size=size, timeout=self._timeout
        )
        sys.excepthook = hook  # torch's would add one more prefix to every line at each `init`
        self._started = weakref.ref(dist.group.WORLD)
