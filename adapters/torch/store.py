"""torch's stores, which carry the control messages of every backend."""

import ipaddress
import secrets
import socket
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .._membership.store import StoreClient
from .._network import LOOPBACK
from .._waiting import polled, to_timedelta
from . import private

TorchStore: TypeAlias = dist.Store

Client: TypeAlias = Any
"""A `dist.Store`. torch's type stubs leave out some of its methods."""

_Store: Any = dist.Store  # whose stubs differ between versions of torch

# Our blocking reads are meant to end only when the key is written. This is about the longest that poll() accepts.
_LONGEST_TIMEOUT = timedelta(days=20)

# Before torch 2.8 the libuv server cannot take over a socket, but the other server can.
_USES_LIBUV = torch.__version__ >= "2.8"


def serve(listener: socket.socket) -> dist.TCPStore:
    """Host a store for as long as the result is referenced. If torch opens a store at that port too, it gets this one.

    It takes a socket, since TCPStore listens on every interface whatever address it is given.
    """
    address, port = listener.getsockname()[:2]
    return dist.TCPStore(
        LOOPBACK if ipaddress.ip_address(address).is_unspecified else address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=_USES_LIBUV,
    )


def connect(host: str, port: int, seconds: float) -> Client:
    client = dist.TCPStore(host, port, timeout=min(to_timedelta(seconds), _LONGEST_TIMEOUT))
    client.set_timeout(_LONGEST_TIMEOUT)
    return client


def connect_like(programs: Client) -> Client:
    """Our own part of the program's store, on a connection that the program's blocking reads do not hold up."""
    base = _underlying(programs)
    if not isinstance(base, dist.TCPStore):  # torch's other stores serve several threads at once
        return dist.PrefixStore("rankgroup", programs)
    # Several worlds may share a server under prefixes that cannot be read, so each agrees on a prefix of its own.
    prefix = programs.compare_set("rankgroup/prefix", "", f"rankgroup/{secrets.token_hex(8)}").decode()
    return dist.PrefixStore(prefix, connect(base.host, base.port, programs.timeout.total_seconds()))


def connect_to_running_world() -> Client:
    return connect_like(private.default_store())


def under(prefix: str, store: Client) -> Client:
    return dist.PrefixStore(prefix, store)


def set_timeout(client: Client, timeout: timedelta) -> None:
    """Only on a connection of our own. Any other store is the program's own object, whose timeout must not change."""
    if isinstance(_underlying(client), dist.TCPStore):
        client.set_timeout(timeout)


def _underlying(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def in_memory() -> Client:
    return dist.HashStore()


class GroupStore(_Store):  # type: ignore[misc]
    """The part of the job's store in which the members of one generation exchange Gloo's and NCCL's addresses.

    It polls where Gloo would block, so that all groups can use the shared connection, and it remembers which keys
    this rank has written. torch keeps only its C++ part alive, so whoever holds a Gloo context must hold this too.
    """

    def __init__(self, client: StoreClient, generation: str, timeout: timedelta, closed: threading.Event) -> None:
        super().__init__()
        self._client = client
        self._generation = generation
        self._timeout = timeout
        self._closed = closed
        self._store = dist.PrefixStore(generation, client.shared())
        self.written: set[str] = set()

    def dedicated(self, prefix: str) -> dist.Store:
        """A real store with its own connection, for NCCL: it blocks on its store, and uses it from its own threads."""
        self.written.add(f"{self._generation}/{prefix}/0")  # where NCCL's first rank writes the communicator's id
        return dist.PrefixStore(f"{self._generation}/{prefix}", self._client.connect())

    def shared(self, prefix: str) -> dist.Store:
        """A real store, for a `ProcessGroup` that the program may keep."""
        return dist.PrefixStore(prefix, self._store)

    def set(self, key: str, value: Any) -> None:
        self.written.add(f"{self._generation}/{key}")
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return self._store.check(list(keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        has_ended = polled(lambda: self._closed.is_set() or self.check(keys), longest_sleep=0.05)
        if not has_ended((timeout or self._timeout).total_seconds()) or self._closed.is_set():
            raise RuntimeError(f"a member has not sent its address ({', '.join(keys)})")
