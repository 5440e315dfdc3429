"""Waiting for Gloo's sends and receives.

They cannot be polled, and a wait on one that runs out closes the connection. So a thread waits without a limit,
and the call waits for the thread. Closing the channel wakes a thread whose call has given up.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from datetime import timedelta
from queue import SimpleQueue

import torch.distributed as dist

from .._base.waiting import FOREVER, Ready

_TO_STOP = 2.0


class _Errand:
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
        self.works = []  # or an idle thread would keep the tensors alive

    def end(self) -> None:
        self._has_ended = True
        self._running.release()

    def ready(self, seconds: float) -> bool:
        ended = self._has_ended or self._running.acquire(timeout=seconds)
        if ended and self._error is not None:
            raise self._error
        return ended


class Waiters:
    """As many threads as there have been waits at one time."""

    def __init__(self, limit: timedelta) -> None:
        """`limit` is for a wait that can get no thread."""
        self._limit = limit
        self._errands: SimpleQueue[_Errand | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle: list[None] = []

    def watch(self, works: Iterable[dist.Work]) -> Ready:
        """`works` may start each as it is taken. Those started are waited for even if that raises."""
        errand, has_thread = _Errand(), self._engage()
        try:
            errand.works.extend(works)
        finally:
            if has_thread:
                self._errands.put(errand)
            else:
                errand.wait_out(self._limit)
                errand.end()
        return errand.ready

    def stop(self) -> None:
        """A thread that is still inside Gloo at exit could abort the process."""
        threads, self._threads = self._threads, []
        for _ in threads:
            self._errands.put(None)
        for thread in threads:
            thread.join(_TO_STOP)

    def _engage(self) -> bool:
        with contextlib.suppress(IndexError):
            self._idle.pop()
            return True
        thread = threading.Thread(target=self._serve, name="rankgroup-waiter", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread during exit
            return False
        self._threads.append(thread)
        return True

    def _serve(self) -> None:
        while errand := self._errands.get():
            errand.wait_out()
            self._idle.append(None)
            errand.end()
