"""torch's stores, which carry the control messages of every backend."""

from __future__ import annotations

import socket
from datetime import timedelta

import torch.distributed as dist

from .._concurrency.waiting import to_timedelta

LOOPBACK = "127.0.0.1"

# Our blocking reads are meant to end only when the key is written. This is about the longest that poll() accepts.
_LONGEST_TIMEOUT = timedelta(days=20)


def serve(*, loopback: bool, port: int = 0) -> dist.TCPStore:
    """Host a store for as long as the result is referenced."""
    # TCPStore listens on every interface, whatever address it is given, unless it is handed a socket.
    if loopback:
        listener = socket.create_server((LOOPBACK, port))
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", port))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def connect(host: str, port: int, seconds: float) -> dist.Store:
    client = dist.TCPStore(host, port, timeout=min(to_timedelta(seconds), _LONGEST_TIMEOUT))
    client.set_timeout(_LONGEST_TIMEOUT)
    return client


def in_memory() -> dist.Store:
    return dist.HashStore()
