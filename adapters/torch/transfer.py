"""Waiting for Gloo's sends and receives.

They cannot be polled, and a wait on one that times out closes the connection. So a helper thread waits without a
limit, and the call waits for that thread. Closing the transport wakes a thread whose call has given up.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from threading import get_ident

import torch.distributed as dist

from .. import _thread_pool
from .._future import Future
from .._waiting import FOREVER


class GlooTransfer:
    def __init__(self, works: Iterable[dist.Work], unfinished: set[GlooTransfer], last_resort: timedelta) -> None:
        """`works` may start each one as it is taken. `unfinished` keeps those alive that Gloo may still use.

        `last_resort` limits the wait if no helper thread can start, as during exit on Python 3.12.
        """
        self._works: list[dist.Work] = []
        self._unfinished, self._last_resort = unfinished, last_resort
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
