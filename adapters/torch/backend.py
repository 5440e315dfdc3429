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

from .._concurrency.waiting import to_timedelta
from .._environment import network
from .._transport.backend import Backend, Connection, GroupSpec, NativeGroup
from . import private
from .native_group import TorchNativeGroup, WorldGroup
from .process_group import Adapter
from .transport import TorchTransport


def running_world() -> dist.ProcessGroup | None:
    """torch's default group, unless there is none or it is one that `as_process_group` has installed."""
    world = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    return None if isinstance(world, Adapter) else world


def connect_to_running_world() -> dist.Store:
    return dist.PrefixStore("rankgroup", private.connect_to_default_store())


def steer_gloo(address: str) -> None:
    """Gloo listens at the address of this host's name. If that is loopback, make it listen at `address` instead."""
    if not network.has_outward_name() and (interface := network.interface_of(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def world_identity() -> str:
    """An id for the job's traces that all ranks can compute without communicating."""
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

    def descriptors_needed(self, group_size: int) -> int:
        return 8 + 2 * group_size  # Gloo's event loop and listener, a store client, and two contexts

    def create_group(self, spec: GroupSpec, seconds: float) -> Connection:
        private.require()
        with self._client() as client:
            store, timeout = dist.PrefixStore(spec.generation, client), to_timedelta(seconds)

            def connect_gloo(prefix: str, beside: private.Engine = None) -> private.Engine:
                return private.gloo(
                    dist.PrefixStore(prefix, store), spec.members, self.rank, spec.name, timeout, beside
                )

            native: NativeGroup = WorldGroup()
            programs_gloo = None
            if spec.has_native and len(spec.members) < self.size:
                programs_gloo = connect_gloo("native")  # now, while all members are here
                native = TorchNativeGroup(store, spec, self.rank, programs_gloo, self._timeout)
            transport = TorchTransport(store, spec, self.rank, connect_gloo("gloo", programs_gloo), self._timeout)
            return Connection(spec, transport, native)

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
        """Connecting to peers blocks a store client, so concurrent creations need one each. One is kept for reuse."""
        if not self._kept_is_free.acquire(blocking=False):
            yield self._connect()
            return
        try:
            self._kept = self._kept or self._connect()
            yield self._kept
        finally:
            self._kept_is_free.release()
