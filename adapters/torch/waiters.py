"""Waiting for Gloo's sends and receives.

They cannot be polled, and a wait on one that runs out closes the connection. So a thread waits without a limit,
and the call waits for the thread. Closing the channel wakes a thread whose call has given up.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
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

    def wait_out(self) -> None:
        try:
            for work in self.works:
                work.wait(FOREVER)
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

    def __init__(self) -> None:
        self._errands: SimpleQueue[_Errand | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle: list[None] = []

    def watch(self, works: Iterable[dist.Work]) -> Ready:
        """`works` may start each as it is taken. Those started are waited for even if that raises."""
        try:
            self._idle.pop()
        except IndexError:
            thread = threading.Thread(target=self._serve, name="rankgroup-waiter", daemon=True)
            thread.start()
            self._threads.append(thread)
        errand = _Errand()
        try:
            errand.works.extend(works)
        finally:
            self._errands.put(errand)
        return errand.ready

    def stop(self) -> None:
        """A thread that is still inside Gloo at exit could abort the process."""
        threads, self._threads = self._threads, []
        for _ in threads:
            self._errands.put(None)
        for thread in threads:
            thread.join(_TO_STOP)

    def _serve(self) -> None:
        while errand := self._errands.get():
            errand.wait_out()
            self._idle.append(None)
            errand.end()
