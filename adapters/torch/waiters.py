"""Waiting for Gloo's sends and receives.

They cannot be polled, and a wait on one that runs out closes the connection. So a thread waits without a limit,
and the call waits for the thread. Closing the channel wakes a thread whose call has given up.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from .._base.threads import Crew
from .._base.waiting import FOREVER, Ready


class _Transfers:
    def __init__(self) -> None:
        self.works: list[dist.Work] = []
        self._error: Exception | None = None
        self._has_ended = False
        self._running = threading.Lock()  # cheaper than an Event
        self._running.acquire()

    def wait_out(self, limit: timedelta = FOREVER) -> None:
        try:
            for work in self.works:
                work.wait(limit)
        except Exception as error:
            self._error = error
        self.works = []  # before the call goes on, which may reuse the memory

    def end(self) -> None:
        self._has_ended = True
        self._running.release()

    def ready(self, seconds: float) -> bool:
        ended = self._has_ended or self._running.acquire(timeout=seconds)
        if ended and self._error is not None:
            raise self._error
        return ended


class Waiters(Crew):
    def __init__(self, limit: timedelta) -> None:
        """`limit` is for a wait that can get no thread."""
        super().__init__("waiter")
        self._limit = limit

    def watch(self, works: Iterable[dist.Work]) -> Ready:
        """`works` may start each as it is taken. Those started are waited for even if that raises."""
        transfers = _Transfers()
        try:
            transfers.works.extend(works)
        finally:
            if not self.run(transfers.wait_out, transfers.end):
                transfers.wait_out(self._limit)
                transfers.end()
        return transfers.ready
