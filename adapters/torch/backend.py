"""Starting, borrowing and stopping torch.distributed, and its `ProcessGroup`s."""

import contextlib
import ctypes
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import _network
from .._membership.store import StoreClient
from .._transport.backend import Backend, Connection, GroupInfo, GroupSpec, NativeGroup
from .._waiting import to_timedelta
from . import private, store
from .engine import cut_connections, destroy
from .store import GroupStore
from .transport import TorchTransport

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"

served_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()
"""The `ProcessGroup`s whose calls rankgroup takes, with what it keeps for each."""


def has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def running_world() -> dist.ProcessGroup | None:
    """torch's default group, unless there is none or rankgroup takes its calls."""
    world = dist.group.WORLD if has_default_group() else None
    return None if world is None or world in served_groups else world


def steer_gloo(address: str) -> None:
    """Gloo listens at the address of this host's name. If that is loopback, or if the user has chosen `address` for
    NCCL, make it listen there instead.
    """
    is_needed = not _network.has_outward_name() or _network.is_chosen_for_nccl(address)
    if is_needed and (interface := _network.interface_of(address)):
        os.environ.setdefault(_GLOO_INTERFACE, interface)


@contextlib.contextmanager
def gloo_options(*, on_loopback: bool, is_lazy: bool = False) -> Iterator[None]:
    """For the Gloo groups that torch creates meanwhile only: a later one may be with another job, on other hosts.

    A lazy one connects only if it is used, from torch 2.8. The user's own variables win.
    """
    wanted = {_GLOO_INTERFACE: _network.interface_of(_network.LOOPBACK) or "lo"} if on_loopback else {}
    wanted |= {"TORCH_GLOO_LAZY_INIT": "1"} if is_lazy else {}
    added = {name: value for name, value in wanted.items() if not os.environ.get(name)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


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
            own = dist.PrefixStore(prefix, addresses)
            address = _network.LOOPBACK if self._is_on_loopback else None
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
        with private.without_redirection(), gloo_options(on_loopback=self._is_on_loopback):
            dist.init_process_group(
                private.backend_string(), store=programs, rank=self.rank, world_size=self.size, timeout=self._timeout
            )
        sys.excepthook = hook  # torch's would add one more prefix to every line at each `init`
        private.rename_default_group(name)
        self._started = weakref.ref(dist.group.WORLD)


class WorldGroup(NativeGroup):
    def get(self) -> Any:
        return dist.group.WORLD

    def abort(self, *, has_lost_a_member: bool) -> None:
        """The default group cannot be replaced, so it is left alone for as long as it may work."""
        if has_lost_a_member and (world := running_world()) is not None:
            cut_connections(world)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(world))  # so that its destructor cannot hold up the exit


class TorchNativeGroup(NativeGroup):
    """It has its own Gloo context, since our async calls would interleave with the program's calls on a shared one."""

    def __init__(self, store: GroupStore, spec: GroupSpec, rank: int, gloo: private.Engine, timeout: timedelta) -> None:
        super().__init__()
        self._store = store
        self._gloo = gloo
        self._timeout = timeout
        self._identity = (spec.members, rank, spec.name)
        self._registrations = 0
        self._is_aborted = False

    def get(self) -> Any:
        # Register it only when asked: each registered group changes the names that torch gives the program's own.
        if self._group is None or not private.is_registered(self._group):
            self._registrations += 1  # NCCL must not find the keys of an earlier registration
            prefix = f"registered{self._registrations}"
            nccl = None
            if private.has_nccl():
                nccl = private.nccl(self._store.dedicated(f"{prefix}/cuda"), *self._identity, self._timeout)
            private.set_timeout(self._gloo, self._timeout)
            self._group = private.register(self._store.shared(prefix), *self._identity, self._gloo, nccl)
        return self._group

    def abort(self, *, has_lost_a_member: bool) -> None:
        self._is_aborted = True
        cut_connections(self._gloo)

    def close(self) -> None:
        if self._group is not None:
            private.unregister(self._group)
        engines = [self._group, self._gloo]
        del self._group, self._gloo, self._store
        if self._is_aborted:
            destroy(engines)


def read_group(candidate: object) -> GroupInfo | None:
    """For a `ProcessGroup` that the program has passed in."""
    if type(candidate) is int and candidate == dist.GroupMember.NON_GROUP_MEMBER:
        return GroupInfo(None, alive=True)
    if not isinstance(candidate, dist.ProcessGroup):
        return None
    if not private.is_registered(candidate):
        return GroupInfo((), alive=False)
    world = (dist.get_rank(), dist.get_world_size())
    return GroupInfo(dist.get_process_group_ranks(candidate), alive=True, world=world)
