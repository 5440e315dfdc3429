"""Clearing horovodrun's Gloo rendezvous server, so that Horovod can be started again.

Its server clears a scope once every rank has signed off from it, but then forgets the sign-offs from all
other scopes too. So addresses may stay behind, and the next start connects to them and aborts.
"""

from __future__ import annotations

import contextlib
import os
from http import HTTPStatus
from http.client import HTTPConnection

import horovod.torch as hvd


def clear() -> None:
    """To be called by every rank after a start, with a collective between this and the next start."""
    host, port = (os.environ.get(f"HOROVOD_GLOO_RENDEZVOUS_{name}") for name in ("ADDR", "PORT"))
    if not (host and port and hvd.gloo_enabled()):
        return

    def request(method: str, path: str) -> int:
        with contextlib.closing(HTTPConnection(host, int(port), timeout=30)) as connection:
            connection.request(method, path)
            return connection.getresponse().status

    for path in (
        f"/global/{hvd.rank()}",
        f"/local_{os.environ.get('HOROVOD_HOSTNAME', 'localhost')}/{hvd.local_rank()}",
        f"/cross_{hvd.local_rank()}/{hvd.cross_rank()}",
    ):
        while request("GET", path) == HTTPStatus.OK and request("DELETE", path) == HTTPStatus.OK:
            pass  # each DELETE is one more sign-off
