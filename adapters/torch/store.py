"""torch's stores, which carry the control messages of every backend."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .._network import LOOPBACK
from .._waiting import to_timedelta

TorchStore: TypeAlias = dist.Store

Client: TypeAlias = Any
"""A `dist.Store`. torch's type stubs leave out some of its methods."""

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
    base = underlying(programs)
    if not isinstance(base, dist.TCPStore):  # torch's other stores serve several threads at once
        return dist.PrefixStore("rankgroup", programs)
    # Several worlds may share a server under prefixes that cannot be read, so each agrees on a prefix of its own.
    prefix = programs.compare_set("rankgroup/prefix", "", f"rankgroup/{secrets.token_hex(8)}").decode()
    return dist.PrefixStore(prefix, connect(base.host, base.port, programs.timeout.total_seconds()))


def under(prefix: str, store: Client) -> Client:
    return dist.PrefixStore(prefix, store)


def set_timeout(client: Client, timeout: timedelta) -> None:
    """Only on a connection of our own. Any other store is the program's own object, whose timeout must not change."""
    if isinstance(underlying(client), dist.TCPStore):
        client.set_timeout(timeout)


def underlying(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def in_memory() -> Client:
    return dist.HashStore()
