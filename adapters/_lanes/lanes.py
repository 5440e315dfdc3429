"""Running each lane's calls in the order in which they were made."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from .._base.backend import Backend, Members
from .._base.errors import MismatchError, NotInitializedError, summarize
from .._base.exiting import FailedExit
from .._base.single import Mailbox
from .._base.sites import main_thread_site
from .._base.store import Connect
from .._base.threads import Crew
from .._control.control import Control
from .._control.notices import Departure, Report
from .diagnosis import activities
from .lane import Address, Bond, Call, Lane, Stream
from .recorder import Recorder, failure_folder
from .watch import Watch
from .work import Work

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_TO_ABANDON = 3.0
_TO_EXIT = 2.0


class Task(Protocol[T_co]):
    def communicate(self, watch: Watch) -> None:
        """Any error but a `MismatchError`, which all members raise at the same point, breaks the group."""

    def result(self) -> T_co:
        """The peers are done with this rank by now, so an error here is its own affair."""


class Lanes:
    """A call runs on its caller's thread if it can; a lane borrows a thread only while calls are queued."""

    def __init__(
        self, backend: Backend, connect: Connect, name: Callable[[Members], str], recorder: Recorder, *, fresh: bool
    ) -> None:
        self._recorder = recorder
        self._name = name
        self._lanes: dict[Address, Lane] = {}
        self._pairs: dict[tuple[Members, str], Bond] = {}
        self._queued: dict[Call, Callable[[], None]] = {}
        self._crew = Crew("lane")
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._closed = False
        self._failure: Future[str] = Future()
        self._control = Control(backend, connect, self._report, self._dump_on_failure, fresh=fresh)

    def run(self, address: Address, call: Call, task: Task[T]) -> T:
        with self._lock:
            lane = self._enter(address, call)
            work = self._queue(lane, call, task) if lane.calls else None
            if work is None:
                call.waiter = lane.runner = threading.get_ident()
                lane.calls.append(call)
        if work is not None:
            return work.wait()
        try:
            return self._perform(lane, call, task)
        finally:
            if self._advance(lane):
                self._hand_over(lane)

    def start(self, address: Address, call: Call, task: Task[T]) -> Work[T]:
        with self._lock:
            lane = self._enter(address, call)
            work = self._queue(lane, call, task)
            is_first = len(lane.calls) == 1
        if is_first:
            self._hand_over(lane)
        return work

    def dump_trace(self, folder: Path) -> Path:
        return self._recorder.dump(folder, self._unfinished())

    def is_interrupted(self) -> bool:
        with self._lock:
            return any(map(_runs_on_this_thread, self._lanes.values()))

    def depart(self, handling: BaseException | None = None) -> None:
        """Take no more calls, and tell the peers so. Those already made go on."""
        if not self._closed:
            self._closed = True
            self._control.board.depart(self._departure(None, handling))

    def fail(self, failure: BaseException) -> None:
        """Tell the peers that this rank is done for, and give up every call."""
        if self._failure.done():
            return
        if failure_folder():
            # First, since the launcher may kill everyone as soon as a peer has heard.
            self._dump_on_failure()
            self._control.agent.request_traces(self._control.backend.size)
        self._closed = True
        self._failure.set_result(_explain(failure))
        self._control.board.depart(self._departure(self._failure.result(), None))

    def close(self, failure: BaseException | None, timeout: float) -> None:
        try:
            if failure is None:
                self.depart()
                self._drain(None)  # each call has its own deadline
        except BaseException as interruption:
            failure = interruption
            raise
        finally:
            if failure is not None:
                self.fail(failure)
            # Ranks that all call sys.exit(2) get to print why, before the first to go takes the others along.
            linger = None if not self._failure.done() else _TO_EXIT if isinstance(failure, SystemExit) else 0.0
            if idle := self._drain(_TO_ABANDON):
                self._crew.stop()
            self._control.leave(timeout, idle=idle, linger=linger)

    def _enter(self, address: Address, call: Call) -> Lane:
        if self._closed:
            raise NotInitializedError("rankgroup is shutting down.")
        lane = self._lanes.get(address) or self._lanes.setdefault(address, self._open(address))
        if _runs_on_this_thread(lane):
            raise RuntimeError(f"{call.name} was called in the middle of {lane.calls[0].title}, as by a signal handler")
        call.group = lane.name
        if call.counts or lane.bond.channel is None:  # reading `native` in a loop must not flush the ring
            self._recorder.add(call)
        return lane

    def _open(self, address: Address) -> Lane:
        if not isinstance(address, Stream):
            name = self._name(address)
            return Lane(address, name, Bond(address, name, self._control.builder_for(address, direct=False), False))
        members, suffix = tuple(sorted(address.ranks)), address.context and f"-in-{address.context}"
        if (key := (members, suffix)) not in self._pairs:
            builder, mailbox = self._control.builder_for(members, direct=True), Mailbox() if len(members) == 1 else None
            self._pairs[key] = Bond(members, f"{self._name(members)}-pair{suffix}", builder, True, channel=mailbox)
        return Lane(address, f"{self._name(address.ranks)}-tag{address.tag}{suffix}", self._pairs[key])

    def _queue(self, lane: Lane, call: Call, task: Task[T]) -> Work[T]:
        future: Future[T] = Future()
        cuda: Any = torch.cuda
        stream = cuda.current_stream() if cuda.is_initialized() else None
        finished = cuda.Event() if stream else None

        def perform() -> None:
            try:
                if stream:
                    cuda.set_stream(stream)  # which orders the call after whatever computes its input
                result = self._perform(lane, call, task)
                if finished:
                    finished.record()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)

        self._queued[call] = perform
        lane.calls.append(call)
        return Work(future, call, stream, finished)

    def _hand_over(self, lane: Lane) -> None:
        if not self._crew.run(partial(self._work_off, lane)):
            self._work_off(lane)

    def _work_off(self, lane: Lane) -> None:
        while True:
            self._queued.pop(lane.calls[0])()
            if not self._advance(lane):
                return

    def _perform(self, lane: Lane, call: Call, task: Task[T]) -> T:
        call.began, call.number, call.state = time.monotonic(), lane.begun + 1, "running"
        call.making = lane.bond.blueprint.key if lane.bond.blueprint else None
        lane.begun = call.number
        watch = Watch(self._control, lane, call, self._failure)
        try:
            if lane.verdict is not None:
                raise watch.error(lane.verdict)
            task.communicate(watch)
        except BaseException as error:
            if not isinstance(error, MismatchError):
                watch.give_up(error)
            self._end(lane, call, error)
            self._dump_on_failure()
            raise
        self._end(lane, call, None)
        return task.result()

    def _end(self, lane: Lane, call: Call, error: BaseException | None) -> None:
        with self._lock:
            call.end(error)
            if lane.verdict is None:
                # Numbers start again with each making.
                lane.begun = lane.finished = 0 if lane.bond.channel is None else lane.finished + call.counts

    def _advance(self, lane: Lane) -> bool:
        """End the running call's turn. True if another is waiting."""
        with self._lock:
            lane.calls.popleft()
            lane.runner = None
            if lane.calls:
                return True
            if lane.bond.channel is None and lane.verdict is None:
                del self._lanes[lane.address]
            if self._closed:
                self._changed.notify_all()
            return False

    def _drain(self, seconds: float | None) -> bool:
        with self._lock:
            return self._changed.wait_for(lambda: not any(lane.calls for lane in self._lanes.values()), seconds)

    def _departure(self, failure: str | None, handling: BaseException | None) -> Departure:
        with self._lock:
            live = [lane for lane in self._lanes.values() if lane.bond.channel or (lane.calls and not failure)]
            finished = {lane.bond.name: 0 for lane in live} | {
                lane.name: lane.finished + sum(call.counts and not (call.ended or failure) for call in lane.calls)
                for lane in live
            }
        return Departure(failure=failure, handling=None if handling is None else summarize(handling), finished=finished)

    def _report(self) -> Report:
        with self._lock:
            calls = activities(self._lanes.values())
            begun = {lane.name: lane.begun for lane in self._lanes.values()}
        return Report(calls=calls, begun=begun, line=str(main_thread_site()))

    def _unfinished(self) -> list[Call]:
        with self._lock:
            return [call for lane in self._lanes.values() for call in lane.calls]

    def _dump_on_failure(self) -> None:
        self._recorder.dump_on_failure(self._unfinished())


def _runs_on_this_thread(lane: Lane) -> bool:
    """As when a signal handler has interrupted a call, which then cannot end before the handler does."""
    return lane.runner == threading.get_ident()


def _explain(failure: BaseException) -> str:
    if isinstance(failure, FailedExit):
        return f"called sys.exit({failure.code!r}) at {failure.site}"
    return f"raised {summarize(failure)}"
