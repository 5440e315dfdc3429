"""A result that one thread produces and others wait for."""

import contextlib
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from ._call_site import Site
from ._locks import Lock

T = TypeVar("T")


class Future(Generic[T]):
    """Unlike with `concurrent.futures.Future`, a KeyboardInterrupt in a waiter can never block the producer.

    With a `site`, an error that nobody ever retrieves becomes a warning at that line of the program.
    """

    _result: T

    def __init__(self, site: Site | None = None) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._site = site
        self._warning: weakref.finalize[[str, Site], Future[T]] | None = None
        self._callbacks: deque[Callable[[], object]] = deque()
        self._unfinished = Lock()
        self._unfinished.acquire()

    def set_result(self, result: T) -> None:
        self._result = result
        self._finish()

    def set_error(self, error: BaseException) -> None:
        self.error = error
        if site := self._site:
            self._warning = weakref.finalize(self, _warn, f"{type(error).__name__}: {error}", site)
            if self._site is None:  # `ignore_error` was called just now, on another thread
                self._warning.detach()
        self._finish()

    def wait(self, seconds: float) -> bool:
        """Whether it is done, after blocking for that long at most."""
        if not self.is_done and self._unfinished.acquire(timeout=seconds):
            self._unfinished.release()
        return self.is_done

    def result(self) -> T:
        if not self.is_done:
            with self._unfinished:
                pass
        if self.error is not None:
            self.ignore_error()
            raise self.error
        return self._result

    def ignore_error(self) -> None:
        """Do not warn if it fails."""
        self._site = None
        if self._warning is not None:
            self._warning.detach()

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        """It runs on the thread that finishes the future, or at once if that has happened."""
        self._callbacks.append(callback)
        if self.is_done:
            self._run_callbacks()

    def _finish(self) -> None:
        self.is_done = True
        self._unfinished.release()
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            callback = None
            with contextlib.suppress(IndexError):  # the other thread took the last one
                callback = self._callbacks.popleft()
            if callback:
                callback()


def completed(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def drop_tracebacks(error: BaseException | None) -> None:
    """For an error that will be stored: its tracebacks would keep the failed call's tensors alive."""
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        drop_tracebacks(error.__cause__)
        drop_tracebacks(error.__context__)


def _warn(error: str, site: Site) -> None:
    message = f"an async call failed, and nothing waited for its Work: {error}"
    warnings.warn_explicit(message, RuntimeWarning, site.file, site.line)
