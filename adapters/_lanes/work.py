"""The handle of an asynchronous call."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Work(Generic[T]):
    """A call made with `async_op=True`. It runs to its end whether or not anybody waits for it."""

    def __init__(self, _future: Future[T], _cuda_event: Any = None) -> None:
        self._future = _future
        self._cuda_event = _cuda_event

    def wait(self) -> T:
        """Return the call's result, or raise its error. The call's own timeout bounds the wait."""
        result = self._future.result()
        if self._cuda_event is not None:
            self._cuda_event.wait()  # orders the current stream after the call
        return result

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.done()


def finished(result: T) -> Work[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return Work(future)
