"""The handle of an asynchronous call."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import torch

from .._base.errors import NotInitializedError
from .._values.nest import Nest
from .lane import Call

T = TypeVar("T")


class Work(Generic[T]):
    """A call made with `async_op=True`. It runs to its end whether or not anybody waits for it."""

    def __init__(self, _future: Future[T], _call: Call | None = None, _stream: Any = None, _event: Any = None) -> None:
        self._future = _future
        self._call = _call
        self._stream = _stream
        self._event = _event
        self._pid = os.getpid()

    def wait(self) -> T:
        """Return the call's result, or raise its error. The call's own timeout bounds the wait."""
        if self._pid != os.getpid() and not self.done():
            raise NotInitializedError("this process is a forked child, and the call goes on in its parent only")
        if self._call is not None:
            self._call.waiter = threading.get_ident()
        result = self._future.result()
        if self._stream is not None and self._stream != (current := torch.cuda.current_stream()):
            self._event.wait(current)
            with contextlib.suppress(TypeError):  # too deep a nest
                for leaf in Nest(result).leaves:
                    if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                        leaf.record_stream(current)  # or the call's stream could reuse it too early
        return result

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.done()

    def _when_done(self, callback: Callable[[], None]) -> None:
        """Unless it is done already, that is before the lane's next call, so the callback must make none."""
        self._future.add_done_callback(lambda _: callback())


class Sequel(Work[T]):
    """Several calls as one. The first `wait` makes the result from theirs, on its own thread."""

    def __init__(self, parts: Sequence[Work[Any]], finish: Callable[..., T]) -> None:
        self._parts = parts
        self._finish = finish
        self._finishing = threading.Lock()
        self._results: list[T] = []

    def wait(self) -> T:
        results = [part.wait() for part in self._parts]
        with self._finishing:
            if not self._results:
                self._results.append(self._finish(*results))
        return self._results[0]

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def _when_done(self, callback: Callable[[], None]) -> None:
        (only,) = self._parts
        only._when_done(callback)


def finished(result: T) -> Work[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return Work(future)
