"""Using torch's engines, Gloo and NCCL, without their timeouts: the options of a call, waiting, and closing.

Deadlines are kept above the transport.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from datetime import timedelta
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from .. import _thread_pool
from .._future import Future
from .._transport.interface import CPU
from .._waiting import FOREVER, to_timedelta
from .private import Engine

_UNUSED_TAG = 1 << 15
_SECONDS_TO_DESTROY = 0.25

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


@functools.cache
def all_to_all_options() -> Any:
    return _without_timeout(dist.AllToAllOptions())


@functools.cache
def all_reduce_options(op: str) -> Any:
    options = _without_timeout(dist.AllreduceOptions())
    options.reduceOp = _OPS[op]
    return options


def broadcast_options(root: int) -> Any:
    options = _without_timeout(dist.BroadcastOptions())
    options.rootRank = root
    return options


def _without_timeout(options: Any) -> Any:
    options.timeout = FOREVER
    return options


class GlooTransfer:
    """Gloo's sends and receives cannot be polled, and a wait on one that times out closes the connection.

    So a helper thread waits without a limit, and the call waits for that thread. Closing the transport wakes a thread
    whose call has given up.
    """

    def __init__(self, works: Iterable[dist.Work], unfinished: set[GlooTransfer], last_resort: timedelta) -> None:
        """`works` may start each one as it is taken. `unfinished` keeps those alive that Gloo may still use.

        `last_resort` limits the wait if no helper thread can start, as during exit on Python 3.12.
        """
        self._works: list[dist.Work] = []
        self._unfinished = unfinished
        self._last_resort = last_resort
        self.waiter: Future[None] | None = None
        unfinished.add(self)
        self._works.extend(works)

    def ready(self, seconds: float) -> bool:
        if self.waiter is None:
            caller = get_ident()
            self.waiter = _thread_pool.submit(
                lambda: self.finish(self._last_resort if get_ident() == caller else FOREVER)
            )
        if not self.waiter.wait(seconds):
            return False
        self.waiter.result()
        return True

    def finish(self, limit: timedelta = FOREVER) -> None:
        for work in self._works:
            work.wait(limit)
        self._works.clear()
        self._unfinished.discard(self)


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
