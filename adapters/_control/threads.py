"""The threads that talk to the store."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any, TypeVar

from .._base.store import Connect, Store
from .._base.threads import join, start
from .._base.waiting import Ready, polled

T = TypeVar("T")

_SLOW = 0.5


class StoreLostError(Exception):
    """The store's host has gone."""


class Clerk:
    """Runs store operations for other threads, which can then give up on a host that has frozen."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._errands: SimpleQueue[tuple[Callable[[Store], Any], futures.Future[Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._busy_since: float | None = None
        self.lost: str | None = None

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _SLOW

    def attempt(self, errand: Callable[[Store], T], seconds: float | None = None) -> T | None:
        """The errand's result, or None if the store is slow or lost. A slow errand is still run."""
        future = self._submit(errand)
        seconds = seconds or (0.01 if self.is_stalled else _SLOW)
        if not futures.wait([future], seconds).done or isinstance(future.exception(), StoreLostError):
            return None
        return future.result()

    def until(self, step: Callable[[Store], bool]) -> Ready:
        """Repeats `step` until it returns True. Raises `StoreLostError`."""
        running: list[futures.Future[bool]] = []

        def test() -> bool:
            if not running:
                running.append(self._submit(step))
            return bool(futures.wait(running, 0.05).done) and running.pop().result()

        return polled(test, longest_nap=0.05)

    def start(self) -> None:
        with self._starting:
            self._thread = self._thread or start("clerk", self._run)

    def stop(self) -> None:
        self.lost = self.lost or "this rank has shut down"
        if self._thread is not None:
            self._errands.put(None)
            join(self._thread)

    def _submit(self, errand: Callable[[Store], T]) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        if self.lost:
            future.set_exception(StoreLostError(self.lost))
            return future
        self.start()
        self._errands.put((errand, future))
        return future

    def _run(self) -> None:
        store: Store | None = None
        while item := self._errands.get():
            errand, future = item
            self._busy_since = time.monotonic()
            try:
                if self.lost:
                    raise StoreLostError(self.lost)
                store = store or self._connect()
                future.set_result(errand(store))
            except (RuntimeError, OSError) as error:  # what torch's stores raise
                self.lost = str(error).partition("\n")[0] or type(error).__name__
                future.set_exception(StoreLostError(self.lost))
            except Exception as error:
                future.set_exception(error)
            self._busy_since = None


class Listener:
    """Repeats a step that blocks on the store, until the step returns False or the store is lost."""

    def __init__(self, role: str, connect: Connect, step: Callable[[Store], bool]) -> None:
        self._thread = start(role, lambda: self._run(connect, step))

    def join(self) -> bool:
        """To be called after waking the step: a thread still inside the store at exit aborts the process."""
        return join(self._thread)

    @staticmethod
    def _run(connect: Connect, step: Callable[[Store], bool]) -> None:
        try:
            store = connect()
            while True:
                try:
                    if not step(store):
                        return
                except RuntimeError:
                    store.check([""])  # raises again unless the read merely outlasted the store's timeout
        except (RuntimeError, OSError):
            return
