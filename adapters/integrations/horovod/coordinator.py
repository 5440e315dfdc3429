"""Running a process set's operations, which each rank may submit in an order of its own.

While operations are pending on this rank, one thread takes part in rounds of negotiation, and runs what they find
complete. That is the caller of a blocking operation, or else a worker. A round waits for every rank, so an idle process
set has no thread and sends nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch

from ... import _thread_pool
from ..._api import current
from ..._api.dispatch import CallBuilder, free_later
from ..._api.job import Job
from ..._call_site import Site, main_thread_frame
from ..._communicator.call import Call
from ..._communicator.operation import Operation
from ..._communicator.streams import CallStreams, QueueStreams, current_device, on_accelerator
from ..._communicator.watchdog import Watchdog
from ..._errors import NotInitializedError, show_group, summarize
from ..._future import drop_tracebacks
from ..._locks import Doorbell, RLock
from ..._membership.records import Report
from ..._signals import is_from_handler, reraise_if_from_handler
from ..._transport import devices
from ..._values.nest import leaves_of
from .errors import error_of
from .negotiation import JOIN, Announcement, Entry, Match, Round, Table, broken_by
from .requests import Allreduce, Request, Runner
from .stall_inspector import Limits, StallInspector, activity_of
from .submission import Submission

# While all ranks wait for different operations, the rounds find nothing new. They then slow down to this pause.
_LONGEST_PAUSE = 0.05

_NAMES_RECORDED = 4


_Outcome = tuple[Submission, Any, BaseException | None]


class _Part(NamedTuple):
    """An operation in a batch. A rank that has joined takes part without a submission."""

    key: str
    request: Request
    submission: Submission | None


class Coordinator:
    def __init__(self, job: Job, ranks: tuple[int, ...], context: str, limits: Limits) -> None:
        self._job, self._context = job, context
        self.group = job.resolve(ranks, context, needs_declaration=False)
        self._table = Table(ranks)
        self._timeout, self._inspector = limits.deadline, StallInspector(limits, ranks, job.rank)
        self._last_news = 0.0
        self._streams = QueueStreams()
        self._unnamed = itertools.count(1)
        self._failure: BaseException | None = None

        self._lock = RLock()
        self._pending: dict[str, Submission] = {}  # by key
        self._awaited: tuple[Submission, float] | None = None  # what the program waits for, and since when
        self._announced_wait: Submission | None = None  # what it waited for when the current round began
        self.deferred: set[str] = set()  # keys that an optimizer will submit only in `step`
        self._doorbell = Doorbell()
        self._runner: int | None = None  # the thread that runs the rounds
        self._is_worker_due = False  # one has been started, and has not yet looked at `_runner`

    def restart_numbering(self) -> None:
        """After `join`, since the ranks have submitted different numbers of operations."""
        self._unnamed = itertools.count(1)

    def submit(self, key: str | None, request: Request) -> Submission:
        """Without a key, it gets the next number. As in Horovod, a call that is refused does not use one up."""
        self._job.require_own_process()
        if self._runner == get_ident():
            raise RuntimeError("it was called in the middle of another operation, as by a signal handler")
        streams = None
        if devices.running_module():
            streams = CallStreams(self._streams, on_accelerator(request.tensors), self._accelerator())
        with self._lock:
            if key in self._pending:
                raise ValueError(f"{key} is still pending. Wait for it first, or give this one another name")
            submission = Submission(self, key or f"unnamed operation {next(self._unnamed)}", request)
            submission.streams = streams
            self._pending[submission.key] = submission
            self.deferred.discard(submission.key)
        return submission

    def wait_for(self, submission: Submission) -> None:
        """Note that the program has begun to wait."""
        self._awaited = (submission, time.monotonic())

    def stop_waiting_for(self, submission: Submission) -> None:
        if self._awaited and self._awaited[0] is submission:
            self._awaited = None

    def extend_report(self, report: Report) -> None:
        name = self._job.communicators.name_of(self.group.id)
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

    def ensure_running(self) -> None:
        if self._runner is not None:
            self._doorbell.ring()
        elif self._pending and not self._is_worker_due:
            try:
                self._is_worker_due = True
                _thread_pool.submit(self.run_rounds)
            except BaseException:
                self._is_worker_due = False
                raise

    def run_rounds(self, until: Submission | None = None) -> None:
        """Unless another thread does. Without `until`, it goes on for as long as anything is pending."""
        me = get_ident()
        try:
            with self._lock:
                self._runner = self._runner or me
                self._is_worker_due = self._is_worker_due and until is not None
            last_news = time.monotonic()
            while self._runner == me and self._pending and not (until and until.future.is_done):
                if self._run_round():
                    last_news = time.monotonic()
                else:
                    self._doorbell.wait(min((time.monotonic() - last_news) / 16, _LONGEST_PAUSE))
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
            self.ensure_running()

    def close(self, *, frees: bool) -> None:
        """Pending operations fail. It does not wait for the other ranks."""
        self._failure = NotInitializedError("its process set has been removed, or hvd.shutdown() has been called")
        self._doorbell.ring()
        if frees:
            free_later(self._job, self.group.ranks, self._context)

    def _run_round(self) -> bool:
        """Returns whether any rank had submitted something new."""
        self._doorbell.wait(0)
        if self._failure:
            raise self._failure
        announcements = self._negotiate()
        matches = self._table.update(announcements)
        outcomes = self._run_matches(matches)
        # Only now, or the program could exit while the other ranks still need this one for the rest of the round.
        self._resolve(outcomes)
        if not matches and all(each.is_blocked for each in announcements) and self._announced_wait:
            self._announced_wait.is_wait_cancelled = True
        has_news = any(each.entries for each in announcements)
        if has_news:
            self._last_news = time.monotonic()
        return has_news

    def _negotiate(self) -> list[Announcement]:
        with self._lock:
            awaited, pending = self._awaited, list(self._pending.values())
        self._announced_wait = awaited[0] if awaited and awaited[0].key in self._pending else None
        new = [each for each in pending if not each.is_announced]
        entries = [Entry.of(each.key, each.request, str(each.site)) for each in new]
        round = Round(Announcement(entries, self._announced_wait is not None), self._inspect_wait)
        for each in new:
            each.is_announced = True
        announcements: list[Announcement] = self._dispatch("negotiate", lambda: round, pending[0].site, math.inf)
        return announcements

    def _inspect_wait(self, call: Call, watchdog: Watchdog) -> None:
        with self._lock:
            awaited, stalled = self._awaited, next(iter(self._pending.values()))
        # `join` waits for as long as the other ranks make progress.
        since = max(stalled.submitted, self._last_news) if stalled.key == JOIN else stalled.submitted
        is_overdue = time.monotonic() >= since + self._timeout
        if awaited and awaited[0].key != JOIN and not (awaited[0].future.is_done or is_overdue):
            stalled, since = awaited
        self._inspector.inspect(self._job.communicators.control, call, watchdog, stalled, since)

    def _run_matches(self, matches: Sequence[Match]) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        batches: dict[object, list[_Part]] = {}
        for match in matches:
            own = self._pending[match.key] if self._job.rank in match.entries else None
            if own:
                own.has_late_member = any(entry.is_late for entry in match.entries.values())
            if (problem := match.problem()) or match.key == JOIN:
                outcomes += [(own, match.last_rank, problem)] if own else []
            elif own or match.description.kind == Allreduce.kind:
                request = own.request if own else Allreduce.of_zeros(match.description, self._accelerator)
                batch = match.key if request.batch is None else (type(request), request.batch)
                batches.setdefault(batch, []).append(_Part(match.key, request, own))
        for parts in batches.values():
            outcomes += self._run_batch(parts)
        return outcomes

    def _run_batch(self, parts: Sequence[_Part]) -> list[_Outcome]:
        keys, requests, submissions = zip(*parts, strict=True)
        own = [each for each in submissions if each]
        site = (own[0] if own else self._pending[JOIN]).site
        run = Runner(
            self.group, self._job.settings.allow_pickle, partial(self._run_named, requests[0].kind, keys, site)
        )
        try:
            with contextlib.ExitStack() as stack:
                for streams in filter(None, (each.streams for each in own)):
                    stack.enter_context(streams.selected())
                results = type(requests[0]).run_batch(requests, run)
        except Exception as error:
            reraise_if_from_handler(error)
            return [(each, None, error) for each in own]
        outcomes: list[_Outcome] = [(each, r, None) for each, r in zip(submissions, results, strict=True) if each]
        for each, result, _ in outcomes:
            if each.streams:
                each.streams.end([tensor for tensor in on_accelerator(leaves_of(result)) if not tensor.is_sparse])
        return outcomes

    def _run_named(self, kind: str, keys: Sequence[str], site: Site, build: Callable[[], Operation]) -> Any:
        """Run an operation whose entry in the flight recorder shows the program's names."""
        names = [key.removeprefix(f"{kind} ") for key in keys if key.startswith(kind)]
        more = f" and {len(names) - _NAMES_RECORDED} more" if len(names) > _NAMES_RECORDED else ""

        def build_named() -> Operation:
            operation = build()
            operation.fields += (("names", ", ".join(names[:_NAMES_RECORDED]) + more),)
            return operation

        return self._dispatch(kind, build_named if names else build, site, self._timeout)

    def _dispatch(self, kind: str, build: Callable[[], Operation], site: Site, timeout: float) -> Any:
        if current.joined() is not self._job:  # the call would take a later job
            raise NotInitializedError("hvd.shutdown() has been called")
        with CallBuilder(f"hvd.{kind}", self.group, timeout, async_op=False) as call:
            return call.run(build(), site)

    def _resolve(self, outcomes: Sequence[_Outcome]) -> None:
        with self._lock:
            for submission, _, _ in outcomes:
                del self._pending[submission.key]
        for submission, result, error in outcomes:
            if error is None:
                submission.future.set_result(result)
            else:
                title = f"{submission.key} on {show_group(self.group.ranks)}, at {submission.site},"
                submission.future.set_error(error_of(title, error))

    def _fail_all(self, error: BaseException) -> None:
        drop_tracebacks(error)
        self._failure = self._failure or broken_by(error)
        with self._lock:
            pending = list(self._pending.values())
        self._resolve([(each, None, error) for each in pending])

    def _accelerator(self) -> Any:
        return current_device(self._job.topology.local_rank)


def _is_in_backward() -> bool:
    frames = traceback.walk_stack(main_thread_frame())
    return any(frame.f_code is torch.autograd.backward.__code__ for frame, _ in frames)
