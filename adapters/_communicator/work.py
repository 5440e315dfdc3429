"""A queued call, and the handle through which the program waits for it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from .. import _process, _thread_pool
from .._errors import NotInitializedError
from .._future import Future, completed, drop_tracebacks
from .._locks import RLock
from .call import Call
from .operation import Operation
from .streams import CallStreams, on_accelerator

T = TypeVar("T")


class PendingCall:
    """A queued or async call. It refers to the call's input only for as long as it needs that."""

    def __init__(
        self,
        call: Call,
        operation: Operation,
        streams: CallStreams | None,
        finish: Callable[[Any], Any] | None = None,
    ) -> None:
        """`streams` is None if the program has not started an accelerator."""
        self.call = call
        self.streams = streams
        self.task = operation.task
        self.future: Future[Any] = Future(call.site if call.waiter is None else None)
        self._operation: Operation | None = operation
        self._finish = finish
        self._finishing = RLock()
        self._finished: list[Any] = []
        self._pid = _process.pid

    def execute(self, run: Callable[[Call, Operation], Any]) -> Any:
        operation, streams = self._operation, self.streams
        assert operation is not None
        if streams is None:
            return run(self.call, operation)
        with streams.selected():
            result = run(self.call, operation)
        if received := on_accelerator(operation.received(result)):
            streams.end(received)
        elif on_accelerator(operation.arguments()):
            streams.end(())
        return result

    def resolve(self, result: Any, error: BaseException | None) -> None:
        self._operation = self.task = None
        if error is None:
            self.future.set_result(result)
        else:
            self._finish = None
            drop_tracebacks(error)
            self.future.set_error(error)

    def note_waiter(self) -> None:
        """This thread is about to block on the call, which a timeout's diagnosis needs to know."""
        if self._pid != _process.pid and not self.future.is_done:
            raise NotInitializedError("this process is a forked child, and the call goes on in its parent only")
        self.call.waiter = threading.get_ident()
        if self.call.waiter not in _thread_pool.idents:
            self.call.note_wait()

    def wait(self) -> Any:
        self.note_waiter()
        result = self.future.result()
        if self.streams:
            self.streams.join()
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
        """Return the call's result, or raise its error. The call's own timeout bounds the wait.

        For GPU tensors it waits until the transfer is launched, and orders the current stream after it.
        """
        result: T = self._pending.wait() if self._pending else self._future.result()
        return result

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.is_done

    def _wait_at_most(self, seconds: float) -> bool:
        if self._pending:
            self._pending.note_waiter()
        return self._future.wait(seconds)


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


def failed(error: Exception) -> Work[Any]:
    future: Future[Any] = Future()
    future.set_error(error)
    return Work(future)


def ignore_error(work: Work[Any]) -> None:
    """Suppress the warning about a failed call that nothing waits for."""
    work._future.ignore_error()
