"""Starting, borrowing and stopping torch.distributed."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator

import torch.distributed as dist

from .._base import network
from .._base.backend import Backend, Blueprint, Channel
from .._base.waiting import to_timedelta
from . import private
from .channel import TorchChannel
from .process_group import Adapter


def running_world() -> dist.ProcessGroup | None:
    """torch's own, and not one that `as_process_group` has put in its place."""
    world = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    return None if isinstance(world, Adapter) else world


def connect_to_running_world() -> dist.Store:
    return dist.PrefixStore("rankgroup", private.connect_to_default_store())


def steer_gloo(address: str) -> None:
    """Gloo listens where this host's name leads. If other hosts cannot follow, have it listen at `address`."""
    if not network.has_outward_name() and (interface := network.interface_of(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def world_identity() -> str:
    """The best that ranks can agree on without talking, to tell their traces from another job's."""
    address = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    return f"{zlib.crc32(repr(address).encode()):08x}"


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, rank: int, size: int, connect: Callable[[], dist.Store], timeout: float) -> None:
        self._connect = connect
        self._kept: dist.Store | None = None
        self._kept_is_free = threading.Lock()
        self._timeout = to_timedelta(timeout)
        self._started: Callable[[], object] | None = None
        self.rank = rank
        self.size = size

    def make(self, blueprint: Blueprint, seconds: float) -> Channel:
        private.require()
        with self._client() as client:
            store, is_world = dist.PrefixStore(blueprint.key, client), len(blueprint.members) == self.size
            return TorchChannel(store, blueprint, self.rank, is_world, to_timedelta(seconds), self._timeout)

    @property
    def owns_world(self) -> bool:
        return self._started is not None and self._started() is running_world() is not None

    def close(self) -> None:
        self._kept = None
        if self.owns_world:
            dist.destroy_process_group()

    def start_world(self, name: str) -> None:
        private.require()
        store = dist.PrefixStore("world", self._connect())
        store.set_timeout(self._timeout)
        hook = sys.excepthook
        dist.init_process_group(
            private.backend_string(), store=store, rank=self.rank, world_size=self.size, timeout=self._timeout
        )
        sys.excepthook = hook  # torch's would add one more prefix to every line at each `init`
        private.rename_default_group(name)
        self._started = weakref.ref(dist.group.WORLD)

    @contextlib.contextmanager
    def _client(self) -> Iterator[dist.Store]:
        """Connecting to peers blocks a client, so makings cannot share one. One is kept: each costs a DNS query."""
        if not self._kept_is_free.acquire(blocking=False):
            yield self._connect()
            return
        try:
            self._kept = self._kept or self._connect()
            yield self._kept
        finally:
            self._kept_is_free.release()
