"""Getting rid of a Gloo context on which transfers have been abandoned."""

from __future__ import annotations

import contextlib

import torch

from .. import _thread_pool
from .._transport.interface import CPU
from .._waiting import to_timedelta
from .private import Engine

_UNUSED_TAG = 1 << 15
_SECONDS_TO_DESTROY = 0.25


def cut_connections(gloo: Engine) -> None:
    """Make its transfers fail, here and on the peers."""
    # A receive that times out closes every connection of its context. One from a peer that has gone
    # fails early and closes nothing, so try every peer.
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                gloo.recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG).wait(to_timedelta(0))


def destroy(last_references: list[Engine]) -> None:
    """Empty the list on a helper thread, which may never finish.

    Gloo's destructor waits for its collectives. One whose data was half sent or half received is not told that its
    connection has closed, and waits for its timeout.
    """
    _thread_pool.submit(last_references.clear).wait(_SECONDS_TO_DESTROY)
