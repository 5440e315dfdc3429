"""Waiting for Gloo's sends and receives.

They cannot be polled, and a wait on one that times out closes the connection. So a helper thread waits without a
limit, and the call waits for that thread. Closing the transport wakes a thread whose call has given up.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch.distributed as dist

from .._concurrency import thread_pool
from .._concurrency.future import Future
from .._concurrency.waiting import FOREVER


class GlooTransfer:
    def __init__(self, works: Iterable[dist.Work], unfinished: set[GlooTransfer]) -> None:
        """`works` may start each one as it is taken. `unfinished` keeps those alive that Gloo may still use."""
        self._works: list[dist.Work] = []
        self._unfinished = unfinished
        self.waiter: Future[None] | None = None
        unfinished.add(self)
        self._works.extend(works)

    def ready(self, seconds: float) -> bool:
        self.waiter = self.waiter or thread_pool.submit(self.finish)
        if not self.waiter.wait(seconds):
            return False
        self.waiter.result()
        return True

    def finish(self) -> None:
        for work in self._works:
            work.wait(FOREVER)
        self._works.clear()
        self._unfinished.discard(self)
