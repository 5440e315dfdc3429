"""Running each lane's calls in the order in which they were made."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from .._base.backend import Backend, Members
from .._base.errors import MismatchError, NotInitializedError, summarize
from .._base.sites import site_of
from .._base.store import Connect
from .._control import threads
from .._control.control import Control
from .._control.notices import Departure, Report
from .lane import Call, Lane
from .watch import Watch, activity
from .work import Work

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_TO_ABANDON = 3.0


class Task(Protocol[T_co]):
    def communicate(self, watch: Watch) -> None:
        """Any error but a `MismatchError`, which all members raise at the same point, breaks the group."""

    def result(self) -> T_co:
        """The peers are done with this rank by now, so an error here is its own affair."""


class Lanes:
    """A call runs on its caller's thread if it can; a lane has a thread only while calls are queued."""

    def __init__(self, backend: Backend, connect: Connect, name: Callable[[Members], str], *, fresh: bool) -> None:
        self._name = name
        self._lanes: dict[Members, Lane] = {}
        self._queued: dict[Call, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._exiting = threading.Event()
        self._control = Control(backend, connect, self._report, fresh=fresh)

    def run(self, members: Members, call: Call, task: Task[T]) -> T:
        with self._changed:
            lane = self._lane(members)
            work = self._queue(lane, call, task) if lane.calls else None
            if work is None:
                lane.calls.append(call)
        if work is not None:
            return work.wait()
        try:
            return self._perform(lane, call, task)
        finally:
            if self._advance(lane):
                threads.start("lane", partial(self._work_off, lane))

    def start(self, members: Members, call: Call, task: Task[T]) -> Work[T]:
        with self._changed:
            lane = self._lane(members)
            work = self._queue(lane, call, task)
            if len(lane.calls) == 1:
                threads.start("lane", partial(self._work_off, lane))
        return work

    def announce(self, failure: BaseException) -> None:
        """Tell the peers that this rank is done for, and stop waiting for them."""
        self._control.board.depart(self._departure(failure))
        self._exiting.set()

    def close(self, failure: BaseException | None, timeout: float) -> None:
        self._closed = True
        try:
            if failure is None:
                self._drain(None)  # each call has its own deadline
        except BaseException as interruption:
            failure = interruption
            raise
        finally:
            if failure is not None:
                self.announce(failure)
            self._control.leave(self._departure(failure), timeout, idle=self._drain(_TO_ABANDON))

    def _lane(self, members: Members) -> Lane:
        if self._closed:
            raise NotInitializedError("rankgroup is shutting down.")
        if members not in self._lanes:
            self._lanes[members] = Lane(members, self._name(members))
        return self._lanes[members]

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
        return Work(future, finished)

    def _work_off(self, lane: Lane) -> None:
        while True:
            self._queued.pop(lane.calls[0])()
            if not self._advance(lane):
                return

    def _perform(self, lane: Lane, call: Call, task: Task[T]) -> T:
        call.began, call.number = time.monotonic(), lane.begun + 1
        lane.begun = call.number
        watch = Watch(self._control, lane, call, self._exiting)
        if lane.verdict is not None:
            raise watch.error(lane.verdict)
        try:
            task.communicate(watch)
        except MismatchError:
            lane.finished = call.number
            raise
        except BaseException as error:
            watch.give_up(error)
            raise
        if lane.channel is None:
            lane.finished = 0  # numbers start again with each making
        elif call.counts:
            lane.finished = call.number
        lane.begun = lane.finished
        return task.result()

    def _advance(self, lane: Lane) -> bool:
        """End the running call's turn. True if another is waiting."""
        with self._changed:
            lane.calls.popleft()
            if lane.calls:
                return True
            if lane.channel is None and lane.verdict is None:
                del self._lanes[lane.members]
            if self._closed:
                self._changed.notify_all()
            return False

    def _drain(self, seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not any(lane.calls for lane in self._lanes.values()), seconds)

    def _departure(self, failure: BaseException | None) -> Departure:
        with self._changed:
            finished = {lane.name: lane.finished for lane in self._lanes.values() if lane.channel}
        return Departure(failure=None if failure is None else summarize(failure), finished=finished)

    def _report(self) -> Report:
        with self._changed:
            lanes = list(self._lanes.values())
            calls = [activity(lane, lane.calls[0]) for lane in lanes if lane.calls and lane.calls[0].number]
        main = sys._current_frames().get(threading.main_thread().ident or 0)
        return Report(calls=calls, begun={lane.name: lane.begun for lane in lanes}, line=str(site_of(main)))
