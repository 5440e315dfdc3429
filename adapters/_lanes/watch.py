"""Every wait of a call, and the decision to give up."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from .._base.errors import (
    Error,
    GroupBrokenError,
    PeerFailedError,
    PeerTimeoutError,
    name_ranks,
    summarize,
)
from .._base.waiting import Ready
from .._control.control import Control
from .._control.notices import Verdict
from .._control.threads import StoreLostError
from . import diagnosis
from .lane import Call, Lane
from .recorder import failure_folder

# A wait that ends within the first pause never touches the store.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 0.5


class _Advice(NamedTuple):
    absence: str
    deadlock: str
    aftermath: str


_FOR_GROUPS = _Advice(
    "Have every member make the same calls in the same order, or raise the timeout.",
    "Have these ranks make those calls in the same order.",
    "The group is now broken; rankgroup.shutdown() and init() start afresh.",
)
_FOR_PAIRS = _Advice(
    "Give each send a recv with the same tag, or raise the timeout.",
    "A send waits for its recv, so reorder these calls, or use send_recv or async_op.",
    "This pair of ranks is now broken; rankgroup.shutdown() and init() start afresh.",
)


class Watch:
    """Belongs to the call whose turn it is. Whatever it raises has broken the bond, for every member."""

    helpers: Sequence[int] = ()  # non-members that the current wait depends on
    peers_may_leave = False  # they are past the point where this call needs them

    def __init__(self, control: Control, lane: Lane, call: Call, failure: Future[str]) -> None:
        self.control = control
        self.lane = lane
        self.bond = lane.bond
        self.call = call
        self._own_failure = failure

    def wait(self, ready: Ready) -> None:
        pause = min(_FIRST_PAUSE, self.call.deadline.seconds)
        while not ready(pause):
            if self._own_failure.done():
                raise self._break(self._failure([self._rank], f"rank {self._rank} {self._own_failure.result()}"))
            self.control.agent.answer_if_asked()
            if verdict := self._posted_verdict():
                raise self._break(verdict)
            if verdict := self._desertion():
                if ready(0):
                    return
                raise self._end_stream(verdict) if self.bond.is_pair and self.bond.channel else self._break(verdict)
            # Calls queued behind this one have deadlines too.
            urgent = min(self.lane.calls.copy(), key=lambda call: call.deadline.at)
            if urgent.deadline.expired:
                raise self._break(self._timeout(urgent))
            pause = min(pause * 2, _LONGEST_PAUSE, urgent.deadline.remaining)

    def heed_verdict(self) -> None:
        """Raise if another lane has broken the bond while this call waited."""
        if self.bond.verdict:
            raise self.error(self.bond.verdict, was_waiting=True)

    def __enter__(self) -> None:
        """Around calls into the backend or the store: what they raise means that somebody has gone."""

    def __exit__(self, kind: object, cause: BaseException | None, trace: object) -> None:
        if isinstance(cause, Exception) and not isinstance(cause, Error):
            raise self._break(self._posted_verdict() or self._breakdown(cause)) from cause

    def give_up(self, reason: BaseException) -> None:
        """This rank cannot go on with the call, so the peers must not wait for it."""
        if self.lane.verdict is None and (len(self.bond.members) > 1 or self.bond.is_pair):
            self._break(self._failure([self._rank], f"rank {self._rank} raised {summarize(reason)}"))

    def error(self, verdict: Verdict, *, was_waiting: bool = False) -> Error:
        """What a verdict means for this call."""
        stream, story = self.call.stream, f"{verdict['message']} {self._advice.aftermath}"
        # Whichever of a pair's calls broke it, those that were waiting fare alike.
        ours = was_waiting if stream else verdict["number"] == self.call.number
        if verdict["kind"] == "failure" and ours:
            return PeerFailedError(story, ranks=verdict["ranks"])
        late = self._rank in verdict["ranks"] and self.lane.name not in verdict["waiting"]
        if verdict["kind"] == "timeout" and not late and (ours or self.call.deadline.expired):
            return PeerTimeoutError(story, missing=[stream.peer] if stream and verdict["ranks"] else verdict["ranks"])
        return GroupBrokenError(f"{self.call.name} {self.call.whom} cannot run, because {story}")

    @property
    def _advice(self) -> _Advice:
        return _FOR_PAIRS if self.bond.is_pair else _FOR_GROUPS

    @property
    def _rank(self) -> int:
        return self.control.backend.rank

    @property
    def _key(self) -> str | None:
        """Where the verdict is posted. In a store with a past, only a making's own key can be trusted."""
        if self.control.board.fresh:
            return self.bond.name
        return self.bond.blueprint.key if self.bond.blueprint else None

    def _posted_verdict(self) -> Verdict | None:
        return self.bond.verdict or (self.control.board.verdict(self._key) if self._key else None)

    def _break(self, verdict: Verdict) -> Error:
        if failure_folder() and self._posted_verdict() is None:
            self.control.agent.request_traces(self.control.backend.size)
        self.bond.verdict = self.control.board.declare(self._key, verdict) if self._key else verdict
        return self.error(self.bond.verdict, was_waiting=True)

    def _end_stream(self, verdict: Verdict) -> Error:
        """The pair stays whole, so that what the peer sent under other tags is still delivered."""
        self.lane.dead_end = self.control.board.declare(self.lane.name, verdict)
        return PeerFailedError(verdict["message"], ranks=verdict["ranks"])

    def _failure(self, ranks: Sequence[int], reason: str) -> Verdict:
        message = f"{self.call.title} failed: {reason}."
        return Verdict(kind="failure", number=self.call.number, ranks=list(ranks), message=message, waiting=[])

    def _desertion(self) -> Verdict | None:
        """Whether somebody whom this call needs has left the job."""
        name, needed = (self.lane.name, self.call.number) if self.bond.channel else (self.bond.name, 0)
        gone = {
            rank: departure
            for rank, departure in self.control.board.departures([*self.bond.members, *self.helpers]).items()
            if departure["finished"].get(name, -1) < needed
            and (departure["failure"] or (rank in self.bond.members and not self.peers_may_leave))
        }
        if gone:
            return self._failure(list(gone), diagnosis.explain_departures(gone))
        if self.control.clerk.lost and self.control.board.fresh and 0 in self.bond.members:
            return self._store_lost()
        return None

    def _store_lost(self) -> Verdict:
        if self.control.board.fresh:
            return self._failure([0], "rank 0, which holds the job's store, has failed or been killed")
        return self._failure([], "the process that holds torch.distributed's store has gone")

    def _breakdown(self, cause: Exception) -> Verdict:
        board = self.control.board
        if verdict := self._desertion():
            return verdict
        if isinstance(cause, StoreLostError):
            return self._store_lost()
        if (first := board.first_to_fail()) is not None:
            return self._failure([first], diagnosis.explain_departures(board.departures([first])))
        backend = self.bond.builder.backend
        needed = range(backend.size) if backend.makes_everywhere else self.bond.members
        silent = sorted(rank for rank, report in self.control.agent.inquire(needed).items() if report is None)
        who = f"contact with {name_ranks(silent)} is lost, and " if silent else ""
        return self._failure(silent, f"{who}{backend.name} raised {summarize(cause)}")

    def _timeout(self, urgent: Call) -> Verdict:
        control, awaited = self.control, [*self.bond.members, *self.helpers]
        self.lane.timed_out = self.call
        reports = control.agent.inquire(awaited, diagnosis.awaited_in)
        overdue = time.monotonic() - urgent.deadline.at
        missing = diagnosis.missing_from(diagnosis.activity(self.lane, self.call), reports, overdue)
        missing = [rank for rank in missing if rank != self._rank] or [r for r in self.helpers if reports[r] is None]
        advice = self._advice.absence
        waiting = [its["lane"] for rank in missing if (report := reports[rank]) for its in report["calls"]]
        waiting = [name for name in waiting if name != self.lane.name]
        if len(self.bond.members) == 1 and self.bond.is_pair:
            missing, waiting, reason = [self._rank], [self.lane.name], "this rank has not sent it"
        elif control.clerk.is_stalled and control.board.fresh:
            missing = [0] if 0 in awaited else missing
            reason = "rank 0 does not answer, nor does the store that it holds, through which the others would"
        elif missing:
            reason = diagnosis.explain_absence(missing, reports, has_agent=control.board.fresh)
            if deadlock := diagnosis.explain_deadlock(self._rank, reports):
                advice = f"{deadlock}\n{self._advice.deadlock}"
        else:
            reason, advice = "every member has arrived, but the data is still on its way", "Raise the timeout."
        message = f"{self.call.title} timed out after {urgent.deadline.seconds:g} s: {reason}. {advice}"
        return Verdict(kind="timeout", number=self.call.number, ranks=missing, message=message, waiting=waiting)
