"""Starting, borrowing and stopping torch.distributed."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from .. import _network
from .._membership.store import StoreClient
from .._transport.backend import Backend, Connection, GroupSpec, NativeGroup
from .._waiting import to_timedelta
from . import private, store
from .group_store import GroupStore
from .native_group import TorchNativeGroup, WorldGroup, running_world
from .transport import TorchTransport

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def connect_to_running_world() -> store.Client:
    return store.connect_like(private.default_store())


def bare_all_reduce(tensor: torch.Tensor) -> None:
    """torch's own call on its default group, for `rankgroup doctor --gpu` to compare ours with."""
    dist.all_reduce(tensor)


def steer_gloo(address: str) -> None:
    """Gloo listens at the address of this host's name. If that is loopback, make it listen at `address` instead."""
    if not _network.has_outward_name() and (interface := _network.interface_of(address)):
        os.environ.setdefault(_GLOO_INTERFACE, interface)


@contextlib.contextmanager
def _gloo_on_loopback() -> Iterator[None]:
    """Only meanwhile, since the program may later make a group with another job, on other hosts."""
    os.environ[_GLOO_INTERFACE] = _network.interface_of(_network.LOOPBACK) or "lo"
    try:
        yield
    finally:
        del os.environ[_GLOO_INTERFACE]


def world_identity() -> str:
    """An id for the job's traces that all ranks can compute without communicating."""
    address = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    return f"{zlib.crc32(repr(address).encode()):08x}"


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, rank: int, size: int, client: StoreClient, timeout: float, *, is_on_one_host: bool) -> None:
        self._is_on_loopback = is_on_one_host and not os.environ.get(_GLOO_INTERFACE)
        self._client = client
        self._timeout = to_timedelta(timeout)
        self._started: Callable[[], object] | None = None
        self._closed = threading.Event()
        self.rank = rank
        self.size = size

    def descriptors_needed(self, group_size: int) -> int:
        return 8 + 2 * group_size  # Gloo's event loop and listener, and two contexts

    def create_group(self, spec: GroupSpec, seconds: float) -> Connection:
        timeout = to_timedelta(seconds)
        addresses = GroupStore(self._client, spec.generation, timeout, self._closed)

        def connect_gloo(prefix: str, beside: private.Engine = None) -> private.Engine:
            own, address = dist.PrefixStore(prefix, addresses), _network.LOOPBACK if self._is_on_loopback else None
            return private.gloo(own, spec.members, self.rank, spec.name, timeout, address, beside)

        native = WorldGroup() if spec.has_native else NativeGroup()
        programs_gloo = None
        if spec.has_native and (len(spec.members) < self.size or spec.is_replacement):
            programs_gloo = connect_gloo("native")  # now, while all members are here
            native = TorchNativeGroup(addresses, spec, self.rank, programs_gloo, self._timeout)
        transport = TorchTransport(addresses, spec, self.rank, connect_gloo("gloo", programs_gloo), self._timeout)
        return Connection(spec, transport, native, addresses.written)

    @property
    def owns_world(self) -> bool:
        return self._started is not None and self._started() is running_world() is not None

    def close(self) -> None:
        self._closed.set()
        if self.owns_world:
            dist.destroy_process_group()

    def start_world(self, name: str) -> None:
        programs = dist.PrefixStore("world", self._client.connect())
        store.set_timeout(programs, self._timeout)
        hook = sys.excepthook
        with private.without_redirection(), _gloo_on_loopback() if self._is_on_loopback else contextlib.nullcontext():
            dist.init_process_group(
                private.backend_string(), store=programs, rank=self.rank, world_size=self.size, timeout=self._timeout
            )
        sys.excepthook = hook  # torch's would add one more prefix to every line at each `init`
        private.rename_default_group(name)
        self._started = weakref.ref(dist.group.WORLD)
