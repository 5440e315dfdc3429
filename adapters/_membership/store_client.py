"""Using the store from helper threads, so that a frozen store cannot hold a call past its deadline."""

from __future__ import annotations

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from .. import _thread_pool
from .._future import Future
from .._locks import RLock
from .._waiting import Ready, polled
from .store import Store, StoreConnector

T = TypeVar("T")

_SLOW_SECONDS = 0.5


class StoreLostError(Exception):
    """The process that hosts the store has gone."""


class StoreClient:
    """Runs requests, which are functions of the store, one after another on its own thread."""

    def __init__(self, connector: StoreConnector[Store]) -> None:
        self._connector = connector
        self._requests: SimpleQueue[tuple[Callable[[Store], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: Future[None] | None = None
        self._starting = RLock()
        self._busy_since: float | None = None
        self.lost: str | None = None  # why the store can no longer be reached

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _SLOW_SECONDS

    def attempt(self, request: Callable[[Store], T], seconds: float | None = None) -> T | None:
        """The request's result, or None if the store is slow or lost. A slow request is still run later."""
        future = self._submit(request)
        seconds = seconds or (0.01 if self.is_stalled else _SLOW_SECONDS)
        return future.result() if future.wait(seconds) and not isinstance(future.error, StoreLostError) else None

    def until(self, request: Callable[[Store], bool]) -> Ready:
        """A `Ready` that repeats `request` until it returns True. It raises `StoreLostError`."""
        running: list[Future[bool]] = []

        def test() -> bool:
            if not running:
                running.append(self._submit(request))
            return running[0].wait(0.05) and running.pop().result()

        return polled(test, longest_sleep=0.05)

    def start(self) -> None:
        with self._starting:
            self._thread = self._thread or _thread_pool.submit(self._serve, long_lived=True)

    def stop(self) -> None:
        self.lost = self.lost or "this rank has shut down"
        if self._thread is not None:
            self._requests.put(None)
            self._thread.wait(_thread_pool.JOIN_SECONDS)

    def _submit(self, request: Callable[[Store], T]) -> Future[T]:
        future: Future[T] = Future()
        if self.lost:
            future.set_error(StoreLostError(self.lost))
        else:
            self.start()
            self._requests.put((request, future))
        return future

    def _serve(self) -> None:
        while item := self._requests.get():
            request, future = item
            self._busy_since = time.monotonic()
            try:
                if self.lost:
                    raise StoreLostError(self.lost)
                future.set_result(request(self._connector.shared()))
            except (RuntimeError, OSError) as error:  # what torch's stores raise
                self.lost = str(error).partition("\n")[0] or type(error).__name__
                future.set_error(StoreLostError(self.lost))
            except Exception as error:
                future.set_error(error)
            self._busy_since = None


def listen(connector: StoreConnector[Store], step: Callable[[Store], bool]) -> Future[None]:
    """Repeat a step that blocks on the store, until it returns False or the store is lost.

    Before exit, wake the step and wait for the future: a thread that is still inside the store aborts the process.
    """

    def repeat() -> None:
        try:
            store = connector.dedicated()
            while True:
                try:
                    if not step(store):
                        return
                except RuntimeError:
                    store.check([""])  # raises again, unless the step merely outlasted the store's timeout
        except (RuntimeError, OSError):
            return

    return _thread_pool.submit(repeat, long_lived=True)
