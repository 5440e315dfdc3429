"""Running a process set's operations, which each rank may submit in an order of its own.

While operations are pending on this rank, one thread takes part in rounds of negotiation, and runs what they find
complete. That is the caller of a blocking operation, or else a worker. A round waits for every rank, so an idle process
set has no thread and sends nothing. Each round, and each collective that follows from it, is an ordinary call on the
process set's communicator.
"""

import contextlib
import itertools
import math
import sys
import time
import traceback
from threading import get_ident, main_thread
from typing import Any

import torch

from ... import _thread_pool
from ..._api import current
from ..._api.dispatch import CallBuilder, free_later
from ..._api.job import Job
from ..._call_site import main_thread_frame, site_of
from ..._communicator.call import Call
from ..._communicator.streams import CallStreams, QueueStreams, current_device, on_accelerator
from ..._communicator.watchdog import Watchdog
from ..._errors import GroupBrokenError, NotInitializedError, show_group, summarize
from ..._future import Future, drop_tracebacks
from ..._locks import Doorbell, RLock
from ..._membership.records import Report
from ..._signals import is_from_handler, reraise_if_from_handler
from ..._transport import devices
from ..._values.nest import leaves_of
from ..._waiting import Deadline
from ...torch.private import running_backward
from .errors import error_of
from .negotiation import JOIN, Announcement, Entries, Entry, Request, Round, Table, find_mismatch
from .stall_inspector import StallInspector, activity_of

# While all ranks wait for different operations, the rounds find nothing new. They then slow down to this pause.
_LONGEST_PAUSE = 0.05

_NAMES_RECORDED = 4

_Outcomes = dict[Request, BaseException | None]


class Coordinator:
    def __init__(self, job: Job, ranks: tuple[int, ...], context: str) -> None:
        self.job = job
        self.group = job.resolve(ranks, context, needs_declaration=False)
        self.deferred: set[str] = set()  # keys that an optimizer will submit only in `step`
        self._negotiation = CallBuilder("hvd.negotiate", self.group, math.inf, async_op=False)  # alike in every round
        self._table = Table(ranks)
        self._inspector = StallInspector(job, ranks)
        self._last_news = 0.0  # when a round last brought a submission
        self._streams = QueueStreams()
        self._unnamed = itertools.count(1)
        self._failure: BaseException | None = None

        self._lock = RLock()
        self._pending: dict[str, Request] = {}  # by key
        self._awaited: tuple[Request, float] | None = None  # what the program waits for, and since when
        self._doorbell = Doorbell()
        self._runner: int | None = None  # the thread that runs the rounds
        self._is_worker_due = False  # one has been started, and has not yet looked at `_runner`

    def submit(self, request: Request) -> None:
        """Without a key, it gets the next number. As in Horovod, a call that is refused does not use one up."""
        self.job.require_own_process()
        if self._runner == get_ident():
            raise RuntimeError("it was called in the middle of another operation, as by a signal handler")
        request.site = site_of(sys._getframe(), or_main_thread=True)
        request.submitted = time.monotonic()
        request.future = Future(request.site)
        request.entries = {}
        if devices.running_module():
            own_device = current_device(self.job.topology.local_rank)
            request.streams = CallStreams(self._streams, on_accelerator(request.tensors), own_device)
        with self._lock:
            if request.key in self._pending:
                raise ValueError(f"{request.key} is still pending. Wait for it first, or give this one another name")
            request.key = request.key or f"unnamed operation {next(self._unnamed)}"
            self._pending[request.key] = request
            self.deferred.discard(request.key)

    def start(self, request: Request) -> None:
        """Let it run in the background, with all others that are pending."""
        request.is_started = True
        self._ensure_running()

    def wait(self, request: Request) -> Any:
        """Unless it has been started, this thread runs the rounds meanwhile."""
        if not request.future.is_done:
            try:
                self._begin_wait(request)
                if not request.is_started:
                    self._run_rounds(until=request)
                request.future.result()
            finally:
                self._end_wait(request)
        request.future.result()
        if request.streams:
            request.streams.join()
        return request.result

    def wait_unless_deadlocked(self, request: Request, deadline: Deadline) -> bool:
        """For a wait that Horovod does not have. Returns whether the operation has succeeded, and raises nothing."""
        if not request.future.is_done:
            pause = 0.002
            try:
                request.is_wait_optional, request.is_wait_cancelled = True, False
                self._begin_wait(request)
                self.start(request)
                while not (request.future.wait(pause) or request.is_wait_cancelled or deadline.expired):
                    pause = min(pause * 1.1, _LONGEST_PAUSE)
            finally:
                self._end_wait(request)
                request.is_wait_optional = False
        return request.future.is_done and request.future.error is None

    def restart_numbering(self) -> None:
        self._unnamed = itertools.count(1)

    def extend_report(self, report: Report) -> None:
        """Add the pending operations to what this rank tells a peer that asks why it is waiting."""
        name = self.job.communicators.name_of(self.group.id)
        with self._lock:
            keys = list(self._pending)
        report["begun"].update({f"{name}/{key}": 1 for key in keys})
        if self.deferred and not _is_in_backward():  # a checkpoint's nested pass may be the one that has ended
            report["deferred"] += [f"{name}/{key}" for key in self.deferred.copy()]
        if JOIN in keys:
            report["joined"].append(name)
        if (awaited := self._awaited) and awaited[0].key in keys:  # it says more than the round that runs for it
            report["calls"] = [call for call in report["calls"] if call["communicator"] != name]
            report["calls"].append(activity_of(awaited[0], name, self.group.ranks, awaited[1]))

    def close(self, *, frees: bool) -> None:
        """Pending operations fail. It does not wait for the other ranks."""
        self._failure = NotInitializedError("its process set has been removed, or hvd.shutdown() has been called")
        self._doorbell.ring()
        if frees:
            free_later(self.job, self.group.ranks, self.group.id.context)

    def _begin_wait(self, request: Request) -> None:
        # On a GPU, backward runs on a thread of torch's, which the main thread waits for.
        if get_ident() == main_thread().ident or running_backward() is not None:
            self._awaited = (request, time.monotonic())

    def _end_wait(self, request: Request) -> None:
        if (awaited := self._awaited) and awaited[0] is request:
            self._awaited = None
            if request.is_started:  # then it is a worker that has made the calls
                communicators = self.job.communicators
                name = communicators.name_of(self.group.id)
                communicators.recorder.statistics.add_wait(name, self.group.ranks, awaited[1], request.matched)

    def _ensure_running(self) -> None:
        if self._runner is not None:
            self._doorbell.ring()
        elif self._pending and not self._is_worker_due:
            try:
                self._is_worker_due = True
                _thread_pool.submit(self._run_rounds)
            except BaseException:
                self._is_worker_due = False
                raise

    def _run_rounds(self, until: Request | None = None) -> None:
        """Unless another thread does. Without `until`, it goes on for as long as anything is pending."""
        me = get_ident()
        try:
            with self._lock:
                self._runner = self._runner or me
                self._is_worker_due = self._is_worker_due and until is not None
            began = time.monotonic()
            while self._runner == me and self._pending and not (until and until.future.is_done):
                if self._run_round():
                    self._last_news = time.monotonic()
                else:
                    self._doorbell.wait(min((time.monotonic() - max(began, self._last_news)) / 16, _LONGEST_PAUSE))
        except BaseException as error:
            if self._runner != me:  # interrupted before it began
                raise
            is_interrupt = not isinstance(error, Exception) or is_from_handler(error)
            self._fail_all(RuntimeError(f"{summarize(error)} interrupted it") if is_interrupt else error)
            if is_interrupt and until:
                until.future.ignore_error()
                raise
        finally:
            if self._runner == me:
                self._runner = None
            self._ensure_running()

    def _run_round(self) -> bool:
        """Negotiate, and run what is complete. Returns whether any rank had submitted something new."""
        self._doorbell.wait(0)
        if self._failure:
            raise self._failure
        self._require_job()
        with self._lock:
            awaited, pending = self._awaited, list(self._pending.values())
        blocking = awaited[0] if awaited and awaited[0].key in self._pending else None
        own = Announcement([], is_blocked=blocking is not None)
        for each in pending:
            if not each.is_announced:
                own.entries.append(Entry(each.key, each.description, str(each.site), each.turn, each.is_late))
                each.is_announced = True

        everyones = self._negotiation.run(Round(own, self._inspect_wait), pending[0].site)
        matches = self._table.update(everyones)
        # The requests are resolved last, or the program could exit while the other ranks still need this one.
        self._resolve(self._run_matches(matches))
        if blocking and not matches and all(each.is_blocked for each in everyones):
            blocking.is_wait_cancelled = True
        return bool(matches) or any(each.entries for each in everyones)

    def _inspect_wait(self, call: Call, watchdog: Watchdog) -> None:
        with self._lock:
            awaited, stalled = self._awaited, next(iter(self._pending.values()))
        # `join` waits for as long as the other ranks make progress.
        since = max(stalled.submitted, self._last_news) if stalled.key == JOIN else stalled.submitted
        is_overdue = time.monotonic() >= since + self._inspector.timeout
        if awaited and awaited[0].key != JOIN and not (awaited[0].future.is_done or is_overdue):
            stalled, since = awaited
        self._inspector.inspect(call, watchdog, stalled, since)

    def _run_matches(self, matches: dict[str, Entries]) -> _Outcomes:
        """Every rank forms the same batches, in the same order. Returns the error, or None, of each own request."""
        outcomes: _Outcomes = {}
        batches: dict[object, list[Request]] = {}
        for key, entries in matches.items():
            mismatch = find_mismatch(entries, self.group.ranks)
            if self.job.rank in entries:
                request = self._pending[key]
                request.entries, request.matched = entries, time.monotonic()
                outcomes[request] = mismatch
            elif not mismatch and (description := next(iter(entries.values())).description).kind == "allreduce":
                request = self._pending[JOIN].stand_in_for(description)  # this rank has joined
                request.key, request.site = key, self._pending[JOIN].site
            else:
                continue
            if not mismatch:
                fused = key if request.fuses_by is None else (type(request), request.fuses_by)
                batches.setdefault(fused, []).append(request)
        for batch in batches.values():
            try:
                self._run_batch(batch)
            except Exception as error:
                reraise_if_from_handler(error)
                outcomes.update({request: error for request in batch if request in outcomes})
        return outcomes

    def _run_batch(self, batch: list[Request]) -> None:
        self._require_job()  # or the call could go to a later one
        first = batch[0]
        outputs = []
        with contextlib.ExitStack() as stack:
            for request in batch:
                if request.streams:
                    stack.enter_context(request.streams.selected())
            with CallBuilder(f"hvd.{first.kind}", self.group, self._inspector.timeout, async_op=False) as call:
                for collective in first.collectives(batch):
                    collective.fields += _names_for_recorder(batch)
                    outputs.append(call.run(collective, first.site))
            for request in batch:
                request.finish(outputs)
        for request in batch:
            if request.streams:
                request.streams.end([each for each in on_accelerator(leaves_of(request.result)) if not each.is_sparse])

    def _require_job(self) -> None:
        if current.joined() is not self.job:
            raise NotInitializedError("hvd.shutdown() has been called")

    def _resolve(self, outcomes: _Outcomes) -> None:
        with self._lock:
            for request in outcomes:
                del self._pending[request.key]
        for request, error in outcomes.items():
            if error is None:
                request.future.set_result(None)
            else:
                title = f"{request.key} on {show_group(self.group.ranks)}, at {request.site},"
                request.future.set_error(error_of(title, error))

    def _fail_all(self, error: BaseException) -> None:
        drop_tracebacks(error)
        broken = GroupBrokenError(f"the process set is broken until hvd.shutdown(), because {error}")
        self._failure = self._failure or broken
        with self._lock:
            outcomes: _Outcomes = dict.fromkeys(self._pending.values(), error)
        self._resolve(outcomes)


def _names_for_recorder(batch: list[Request]) -> tuple[tuple[str, str], ...]:
    """It is part of the call's fingerprint too, so every rank must produce the same text."""
    names = [each.key.removeprefix(f"{each.kind} ") for each in batch if each.key.startswith(each.kind)]
    more = f" and {len(names) - _NAMES_RECORDED} more" if len(names) > _NAMES_RECORDED else ""
    return (("names", ", ".join(names[:_NAMES_RECORDED]) + more),) if names else ()


def _is_in_backward() -> bool:
    frames = traceback.walk_stack(main_thread_frame())
    return any(frame.f_code is torch.autograd.backward.__code__ for frame, _ in frames)
