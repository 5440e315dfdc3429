"""Clearing horovodrun's Gloo rendezvous server, so that Horovod can be started again.

Its server clears a scope once every rank has signed off from it, but then forgets the sign-offs from all
other scopes too. So addresses may stay behind, and the next start connects to them and aborts.
"""

from __future__ import annotations

import os

import horovod.torch as hvd

from .launcher import has_server, request


def clear() -> None:
    """To be called by every rank after a start, with a collective between this and the next start."""
    if not (has_server() and hvd.gloo_enabled()):
        return
    for path in (
        f"/global/{hvd.rank()}",
        f"/local_{os.environ.get('HOROVOD_HOSTNAME', 'localhost')}/{hvd.local_rank()}",
        f"/cross_{hvd.local_rank()}/{hvd.cross_rank()}",
    ):
        while request("GET", path) is not None and request("DELETE", path) is not None:
            pass  # each DELETE is one more sign-off
