"""Running a process set's operations, which each rank may submit in an order of its own.

A submission starts a worker, which takes part in rounds of negotiation, and runs what they find complete, until nothing
is pending on this rank. A round waits for every rank, so an idle process set has no thread and sends nothing.

As in `CallQueue`, an interrupt between any two steps of `submit` leaves a consistent state.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from .._api.dispatch import InContext, dispatch, free_later
from .._communicator.streams import CallStreams, QueueStreams, current_device, on_accelerator
from .._concurrency import thread_pool
from .._concurrency.future import Future, drop_tracebacks
from .._concurrency.locks import Lock, RLock
from .._errors.call_site import site_of
from .._errors.classes import NotInitializedError, PeerTimeoutError
from .._errors.wording import show_group
from .._operations.operation import Operation
from .._runtime.job import Job
from .._transport import devices
from .._values.nest import leaves_of
from .errors import HorovodInternalError, error_of
from .negotiation import JOIN, Announcement, Entry, Match, Round, Table, broken_by, not_submitted
from .requests import Allreduce, Request, Runner

# While all ranks wait for different operations, the rounds find nothing new. They then slow down to this pause.
_LONGEST_PAUSE = 0.05

# A round may outlast a deadline by this much, so that ranks that are present can say what they are waiting for.
_GRACE = 0.5

_NAMES_RECORDED = 4


class Submission:
    """A request, from when it is submitted until the program has its result."""

    def __init__(self, key: str, request: Request, timeout: float) -> None:
        self.key, self.request = key, request
        self.site = site_of(sys._getframe(), or_main_thread=True)
        self.deadline = time.monotonic() + timeout
        self.future: Future[Any] = Future(self.site)
        self.streams: CallStreams | None = None
        self.is_announced = False

    def wait(self) -> Any:
        result = self.future.result()
        if self.streams:
            self.streams.join()
        return result


def wait_for_all(submissions: Sequence[Submission]) -> None:
    """Raises the first error, but only once no operation writes to the program's tensors any more."""
    errors = []
    for submission in submissions:
        try:
            submission.wait()
        except HorovodInternalError as error:
            errors.append(error)
    if errors:
        raise errors[0]


_Outcome = tuple[Submission, Any, BaseException | None]


class _Part(NamedTuple):
    """An operation in a batch. A rank that has joined takes part without a submission."""

    key: str
    request: Request
    submission: Submission | None


class Coordinator:
    def __init__(self, job: Job, ranks: tuple[int, ...], context: str) -> None:
        self._job, self._scope = job, InContext(ranks, context)
        self.group = job.resolve(ranks, context, needs_declaration=False)
        self._table = Table(ranks)
        self._streams = QueueStreams()
        self._unnamed = itertools.count(1)
        self._failure: BaseException | None = None

        self._lock = RLock()
        self._pending: dict[str, Submission] = {}  # by key
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self._working = Lock()  # held by the worker
        self._first_pending: Submission | None = None  # the one that last found nothing pending
        self._worker_started_for: Submission | None = None

    def next_unnamed_key(self) -> str:
        return f"unnamed operation {next(self._unnamed)}"

    def restart_numbering(self) -> None:
        """After `join`, since the ranks have submitted different numbers of operations."""
        self._unnamed = itertools.count(1)

    def submit(self, key: str, request: Request) -> Submission:
        self._job.require_own_process()
        submission = Submission(key, request, self._job.settings.timeout)
        if devices.running_module():
            submission.streams = CallStreams(self._streams, on_accelerator(request.tensors), self._accelerator())
        try:
            with self._lock:
                if key in self._pending:
                    raise ValueError(f"{key} is still pending. Wait for it first, or give this one another name")
                if not self._pending:
                    self._first_pending = submission
                self._pending[key] = submission
        finally:
            self._wake_worker()
        return submission

    def close(self, *, frees: bool) -> None:
        """Pending operations fail. It does not wait for the other ranks."""
        self._failure = NotInitializedError("its process set has been removed, or hvd.shutdown() has been called")
        self._doorbell.put(None)
        if frees:
            free_later(self._job, self._scope.ranks, self._scope.context)

    def _wake_worker(self) -> None:
        first = self._first_pending
        if self._pending and self._worker_started_for is not first:
            thread_pool.submit(self._work)
            self._worker_started_for = first
        else:
            self._doorbell.put(None)

    def _work(self) -> None:
        with self._working:
            last_news = time.monotonic()
            while self._pending:
                try:
                    has_news = self._run_round()
                except BaseException as error:
                    self._fail_all(error)
                    continue
                if has_news:
                    last_news = time.monotonic()
                else:
                    with contextlib.suppress(Empty):
                        self._doorbell.get(timeout=min((time.monotonic() - last_news) / 16, _LONGEST_PAUSE))

    def _run_round(self) -> bool:
        """Returns whether any rank had submitted something new."""
        while not self._doorbell.empty():
            self._doorbell.get()
        if self._failure:
            raise self._failure
        announcements = self._negotiate()
        outcomes = self._run_matches(self._table.update(announcements))
        # Only now, or the program could exit while the other ranks still need this one for the rest of the round.
        self._resolve(outcomes)
        if timeout := self._table.timeout(announcements):
            key, error = timeout
            self._resolve([(self._pending[key], None, error)] if key in self._pending else [])
            raise error
        has_news = any(each.entries for each in announcements)
        if has_news and (join := self._pending.get(JOIN)):  # it waits for as long as the other ranks make progress
            join.deadline = time.monotonic() + self._job.settings.timeout
        return has_news

    def _negotiate(self) -> list[Announcement]:
        with self._lock:
            pending = list(self._pending.values())
        urgent = min(pending, key=lambda each: each.deadline)
        remaining = max(urgent.deadline - time.monotonic(), 0.0)
        new = [each for each in pending if not each.is_announced]
        entries = [Entry(each.key, each.request.description, str(each.site)) for each in new]
        round = Round(Announcement(entries, None if remaining else urgent.key))
        for each in new:
            each.is_announced = True
        try:
            announcements: list[Announcement] = self._dispatch("negotiate", lambda: round, remaining + _GRACE)
        except PeerTimeoutError as error:
            if error.missing:
                raise not_submitted(urgent.key, error.missing, f"\n{error}") from None
            raise
        return announcements

    def _run_matches(self, matches: Sequence[Match]) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        batches: dict[object, list[_Part]] = {}
        for match in matches:
            own = self._pending[match.key] if self._job.rank in match.entries else None
            if (problem := match.problem()) or match.key == JOIN:
                outcomes += [(own, [*match.entries][-1], problem)] if own else []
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
        run = Runner(self.group, self._job.settings.allow_pickle, partial(self._run_named, requests[0].kind, keys))
        try:
            with contextlib.ExitStack() as stack:
                for streams in filter(None, (each.streams for each in own)):
                    stack.enter_context(streams.selected())
                results = type(requests[0]).run_batch(requests, run)
        except Exception as error:
            return [(each, None, error) for each in own]
        outcomes: list[_Outcome] = [(each, r, None) for each, r in zip(submissions, results, strict=True) if each]
        for each, result, _ in outcomes:
            if each.streams:
                each.streams.end([tensor for tensor in on_accelerator(leaves_of(result)) if not tensor.is_sparse])
        return outcomes

    def _run_named(self, kind: str, keys: Sequence[str], build: Callable[[], Operation]) -> Any:
        """Run an operation whose entry in the flight recorder shows the program's names."""
        names = [key.removeprefix(f"{kind} ") for key in keys if key.startswith(kind)]
        more = f" and {len(names) - _NAMES_RECORDED} more" if len(names) > _NAMES_RECORDED else ""

        def build_named() -> Operation:
            operation = build()
            operation.fields += (("names", ", ".join(names[:_NAMES_RECORDED]) + more),)
            return operation

        return self._dispatch(kind, build_named if names else build)

    def _dispatch(self, kind: str, build: Callable[[], Operation], timeout: float | None = None) -> Any:
        return dispatch(f"hvd.{kind}", lambda *_: build(), self._scope, timeout, False, needs_declaration=False)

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
