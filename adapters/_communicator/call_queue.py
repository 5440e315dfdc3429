"""Running a communicator's calls in the order in which they were made.

A synchronous call on an idle queue runs inline, on the caller's thread. Any other call is queued, and a worker from
the thread pool runs the queued calls until none is left. Repeated calls through shared memory do not wait for that
worker, or for the GIL: they are launched on the compiled code's own thread, and the worker only watches over them.

A signal handler can raise between any two steps of the main thread. So the code that callers run changes shared state
only by single assignments, and holds locks only through `with`. No interrupt can then leave the queue stuck.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from threading import get_ident
from typing import Any

from .. import _thread_pool
from .._call_site import waiting_thread
from .._errors import MismatchError, NotInitializedError
from .._locks import Lock
from .._transport import devices
from . import creation
from .call import Call
from .communicator import Communicator
from .operation import CallContext, Operation
from .repeats import Repeat
from .streams import CallStreams, QueueStreams, current_device, on_accelerator
from .watchdog import Watchdog
from .work import PendingCall, Work


class CallQueue:
    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self._shared = communicator.shared
        self._streams = QueueStreams()
        self._inline: Call | None = None  # the latest call that ran inline
        self._inline_running = Lock()  # held by that call's thread for as long as it runs
        self._inline_thread: int | None = None  # that thread. The lock cannot tell, since the worker takes it too
        self._attempted: Repeat | None = None  # one that runs inline, and has no `Call` yet
        self._pending: OrderedDict[Call, PendingCall] = OrderedDict()  # queued, or running on the worker
        self._working = Lock()  # held by the worker
        self._first_pending: Call | None = None  # the call that last found the queue empty
        self._worker_started_for: Call | None = None  # the same call, once a worker has been started

    def run(self, call: Call, operation: Operation, *, waits: bool = True) -> Any:
        """Make a synchronous call, and return its result. Without `waits`, one that is queued returns its `Work`."""
        call.waiter = get_ident()
        if call.waiter not in _thread_pool.idents:
            call.awaited_by, call.awaited = waiting_thread(), call.called
        running, work = Lock(), None
        with running:
            try:
                with self._shared.lock:
                    if not self._is_busy():
                        self._inline, self._inline_running, self._inline_thread = call, running, call.waiter
                        self._accept(call, operation)
                if self._inline is call:
                    if self._streams.unawaited:
                        self._streams.precede(operation.arguments())
                    if (work := self._run_inline(call, operation)) is None:
                        return operation.result()
            except BaseException as error:
                if self._inline is call:
                    self._fail(call, error)
                raise
            finally:
                if self._inline is call:
                    self._inline_thread = None
        return self._wait_in_queue(call, operation, work, waits=waits)

    def repeat(self, repeat: Repeat, attempt: Callable[..., bool], *arguments: Any) -> bool:
        """Make a synchronous call inline. Returns False if it is left for `run` to make.

        `attempt(*arguments)` runs the whole call, if that needs nothing but the compiled code.
        """
        running, communicator, shared = Lock(), self.communicator, self._shared
        with running:
            try:
                with shared.lock:
                    if communicator.failure or communicator.closed_sequences or shared.is_closed or self._is_busy():
                        return False
                    self._inline, self._inline_running, self._inline_thread = None, running, get_ident()
                    self._attempted = repeat
                if (is_done := attempt(*arguments)) or not repeat.is_unfinished:
                    self._attempted = None
                    return is_done
                call, operation = self._begin_late(repeat), repeat.rest()
                with shared.lock:
                    self._record(call, operation)
                if (work := self._run_inline(call, operation)) is None:
                    repeat.result = operation.result()
                    return True
            except BaseException as error:
                if self._inline_running is running and (failed := self._last_inline()):
                    self._fail(failed, error)
                raise
            finally:
                if self._inline_running is running:
                    self._inline_thread = None
        repeat.result = self._wait_in_queue(call, operation, work, waits=True)
        return True

    def _is_busy(self) -> bool:
        is_unfinished = self._attempted or (self._inline and not self._inline.ended)
        return bool(self._pending or self._inline_running.locked() or is_unfinished)

    def _begin_late(self, repeat: Repeat) -> Call:
        """For an attempt that has not ended the call, which from now on is an ordinary one."""
        call = repeat.new_call()
        self.communicator.begin(call)
        call.began = call.awaited = call.called
        call.awaited_by = waiting_thread()
        call.waiter, self._inline, self._attempted = get_ident(), call, None
        return call

    def _last_inline(self) -> Call | None:
        """Once its thread has stopped running it. An attempt counts only if the peers may have seen it."""
        if (repeat := self._attempted) and repeat.is_unfinished:
            self._begin_late(repeat)
        self._attempted = None
        return self._inline

    def _wait_in_queue(self, call: Call, operation: Operation, work: Work[Any] | None, *, waits: bool) -> Any:
        try:
            work = work or self.start(call, operation)
            self.ensure_worker()
            return work.wait() if waits else work
        except BaseException as error:
            if call in self._pending and not call.ended:  # interrupted, so the result would be lost
                Watchdog(self.communicator, next((each for each in self.calls() if each.number), call)).give_up(error)
            raise

    def start(self, call: Call, operation: Operation, finish: Callable[[Any], Any] | None = None) -> Work[Any]:
        """Make an async call. `finish` turns the operation's result into the call's, on the thread that waits."""
        if self._inline_thread == get_ident():
            other = self._inline.title if self._inline else "another call"
            raise RuntimeError(f"{call.name} was called in the middle of {other}, as by a signal handler")
        pending = self._new_pending(call, operation, finish)
        try:
            with self._shared.lock:
                self._accept(call, operation)
                previous, is_busy = next(reversed(self._pending.values()), None), self._is_busy()
                if previous is None:
                    self._first_pending = call
                self._pending[call] = pending
                if pending.task and (previous.task if previous else not is_busy):
                    pending.task.launch(previous.task if previous else None)
            self.ensure_worker()
        except BaseException:
            if call not in self._pending:
                self._shared.launch_order.pop(call, None)
            self.ensure_worker()  # an interrupt must not leave the call queued without a worker
            raise
        return Work(pending.future, pending)

    @property
    def is_idle(self) -> bool:
        return not (self._pending or self._inline_running.locked())

    def calls(self) -> list[Call]:
        """The calls that are running or queued."""
        with self._shared.lock:
            repeat = self._attempted
            inline = repeat.new_call() if repeat and repeat.is_unfinished else self._inline
            calls = dict.fromkeys([inline if self._inline_running.locked() else None, *self._pending])
        return [call for call in calls if call and not call.ended]

    def _new_pending(self, call: Call, operation: Operation, finish: Callable[[Any], Any] | None = None) -> PendingCall:
        streams = None
        if module := devices.running_module():
            arguments = on_accelerator(operation.arguments())
            # A stream that waits for a CUDA graph's capture becomes part of it, and would have to be joined again.
            if arguments or not module.is_current_stream_capturing():
                streams = CallStreams(self._streams, arguments, current_device(self._shared.local_rank))
        return PendingCall(call, operation, streams, finish)

    def _accept(self, call: Call, operation: Operation) -> None:
        if self._shared.is_closed:
            raise NotInitializedError("rankgroup is shutting down.")
        self._record(call, operation)

    def _record(self, call: Call, operation: Operation) -> None:
        if call.is_numbered or self.communicator.connection is None:  # or `native` in a loop would flood the recorder
            self._shared.recorder.add(call)
        if operation.may_launch and len(self.communicator.members) > 1:
            self._shared.launch_order[call] = None

    def ensure_worker(self) -> None:
        """Start one if calls are pending without one."""
        first = self._first_pending
        if self._pending and self._worker_started_for is not first:
            _thread_pool.submit(self._work)  # if an interrupt makes this happen twice, the second finds nothing to do
            self._worker_started_for = first

    def _run_next(self) -> bool:
        """Run one of the queued calls. Returns whether more are left."""
        with self._shared.lock:
            pending = next(iter(self._pending.values()))
        return self._complete(pending)

    def _communicate(self, call: Call, operation: Operation) -> Work[Any] | None:
        communicator = self.communicator
        if not call.number:
            communicator.begin(call)
        watchdog = Watchdog(communicator, call, operation.inspect_wait)
        context = CallContext(call, communicator, watchdog, operation)
        if communicator.failure:
            raise watchdog.error_for(communicator.failure)
        if communicator.connection is None and operation.connects and len(communicator.members) > 1:
            creation.connect(context)
        operation.communicate(context)
        communicator.end(call, None)
        if call.warning:
            warnings.warn_explicit(call.warning, UserWarning, call.site.file, call.site.line)
        return None

    def _result_of(self, call: Call, operation: Operation) -> Any:
        self._communicate(call, operation)
        return operation.result()

    # Runs a call on its caller's thread. `MessageQueue` overrides it, and may queue the call and return its `Work`.
    _run_inline = _communicate

    def _fail(self, call: Call, error: BaseException) -> None:
        """End a call that has raised. That breaks the communicator, unless all members raise at the same point."""
        if call.ended:
            return  # the error is from `operation.result()`, after the communication has ended
        if call.number and not isinstance(error, MismatchError):
            Watchdog(self.communicator, call).give_up(error)
        self.communicator.end(call, error)
        self._shared.recorder.dump_on_failure()

    def _work(self) -> None:
        with self._working:
            if not self._pending:
                return
            with self._inline_running:  # no other call starts inline while any is pending
                last = self._last_inline()
            if last and not last.ended and last not in self._pending:
                self._fail(last, RuntimeError("the call was interrupted while it was handling an error"))
            while self._run_next():
                pass

    def _complete(self, pending: PendingCall, error: BaseException | None = None) -> bool:
        """Run a queued call, or fail it with `error`. Returns whether more calls are left."""
        result = None
        if error is None:
            try:
                result = pending.execute(self._result_of)
            except BaseException as raised:
                error = raised
        if error is not None:
            self._fail(pending.call, error)
        pending.resolve(result, error)
        with self._shared.lock:
            del self._pending[pending.call]
            return bool(self._pending)
