"""A queued call, and the handle through which the program waits for it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import torch

from .._concurrency.future import Future, completed
from .._concurrency.locks import RLock
from .._errors.classes import NotInitializedError
from .._values.nest import leaves_of
from .call import Call

if TYPE_CHECKING:
    from .watchdog import Watchdog

T = TypeVar("T")


class Runnable(Protocol):
    """The part of an operation that a queue runs."""

    connects: ClassVar[bool]  # whether the communicator has to be connected first, if this is its first call

    def communicate(self, watchdog: Watchdog) -> None:
        """Any error breaks the communicator, except a `MismatchError`, which all members raise at the same point."""

    def result(self) -> Any:
        """Build the call's result. The communication has ended, so an error here affects only this rank."""


class PendingCall:
    """A call that another thread runs. It refers to the call's input only for as long as it needs that."""

    def __init__(self, call: Call, operation: Runnable, finish: Callable[[Any], Any] | None = None) -> None:
        self.call = call
        self.future: Future[Any] = Future(call.site if call.waiter is None else None)
        self._operation: Runnable | None = operation
        self._finish = finish
        self._finishing = RLock()
        self._finished: list[Any] = []
        self._pid = os.getpid()
        cuda: Any = torch.cuda
        self._stream = cuda.current_stream() if cuda.is_initialized() else None
        self._event: Any = cuda.Event() if self._stream else None

    def execute(self, communicate: Callable[[Call, Runnable], object]) -> Any:
        assert self._operation is not None
        if self._stream:
            torch.cuda.set_stream(self._stream)  # orders the call after whatever computes its input
        communicate(self.call, self._operation)
        result = self._operation.result()
        if self._stream:
            self._event.record()
        return result

    def resolve(self, result: Any, error: BaseException | None) -> None:
        self._operation = None
        if error is None:
            self.future.set_result(result)
        else:
            self._finish = None
            self.future.set_error(error)

    def note_waiter(self) -> None:
        """This thread is about to block on the call, which a timeout's diagnosis needs to know."""
        if self._pid != os.getpid() and not self.future.is_done:
            raise NotInitializedError("this process is a forked child, and the call goes on in its parent only")
        self.call.waiter = threading.get_ident()

    def wait(self) -> Any:
        self.note_waiter()
        result = self.future.result()
        if self._stream and self._stream != (current := torch.cuda.current_stream()):
            self._event.wait(current)
            for leaf in leaves_of(result):
                if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                    leaf.record_stream(current)  # or the call's stream could reuse its memory too early
        with self._finishing:
            if not self._finished:
                self._finished.append(self._finish(result) if self._finish else result)
            self._finish = None
        return self._finished[0]


class Work(Generic[T]):
    """A call made with `async_op=True`. It runs to its end whether or not anything waits for it.

    If it fails and `wait` is never called, the error becomes a `RuntimeWarning`.
    """

    def __init__(self, _future: Future[T], _pending: PendingCall | None = None) -> None:
        self._future = _future
        self._pending = _pending

    def wait(self) -> T:
        """Return the call's result, or raise its error. The call's own timeout bounds the wait."""
        result: T = self._pending.wait() if self._pending else self._future.result()
        return result

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.is_done


class JointWork(Work[Any]):
    """Several calls as one, whose result is that of the last."""

    def __init__(self, parts: Sequence[Work[Any]]) -> None:
        self._parts = parts

    def wait(self) -> Any:
        try:
            return [None, *(part.wait() for part in self._parts)][-1]
        except BaseException:
            for part in self._parts:
                ignore_error(part)
            raise

    def done(self) -> bool:
        return all(part.done() for part in self._parts)


def finished(result: T) -> Work[T]:
    return Work(completed(result))


def ignore_error(work: Work[Any]) -> None:
    """Suppress the warning about a failed call that nothing waits for."""
    work._future.ignore_error()
