"""Finding out why a call cannot go on, and putting that into a verdict."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from .._base.errors import name_ranks, summarize
from .._control.control import Control
from .._control.notices import Verdict
from .._control.threads import StoreLostError
from . import diagnosis
from .lane import Bond, Call, Lane


class Advice(NamedTuple):
    absence: str
    deadlock: str
    aftermath: str


_FOR_GROUPS = Advice(
    "Have every member make the same calls in the same order, or raise the timeout.",
    "Have these ranks make those calls in the same order.",
    "The group is now broken; rankgroup.shutdown() and init() start afresh.",
)
_FOR_PAIRS = Advice(
    "Give each send a recv with the same tag, or raise the timeout.",
    "A send waits for its recv, so reorder these calls, or use send_recv or async_op.",
    "This pair of ranks is now broken; rankgroup.shutdown() and init() start afresh.",
)


def advice_for(bond: Bond) -> Advice:
    return _FOR_PAIRS if bond.is_pair else _FOR_GROUPS


class Inquest:
    def __init__(self, control: Control, lane: Lane, call: Call, helpers: Sequence[int], peers_may_leave: bool) -> None:
        self._control, self._rank = control, control.backend.rank
        self._lane, self._bond, self._call = lane, lane.bond, call
        self._helpers, self._peers_may_leave = helpers, peers_may_leave

    def failure(self, ranks: Sequence[int], reason: str) -> Verdict:
        message = f"{self._call.title} failed: {reason}."
        return Verdict(kind="failure", number=self._call.number, ranks=list(ranks), message=message, waiting=[])

    def desertion(self) -> Verdict | None:
        """Whether somebody whom this call needs has left the job."""
        name, needed = (self._lane.name, self._call.number) if self._bond.channel else (self._bond.name, 0)
        gone = {
            rank: departure
            for rank, departure in self._control.board.departures([*self._bond.members, *self._helpers]).items()
            if departure["finished"].get(name, -1) < needed
            and (departure["failure"] or (rank in self._bond.members and not self._peers_may_leave))
        }
        if gone:
            return self.failure(list(gone), diagnosis.explain_departures(gone))
        if self._control.clerk.lost and self._control.board.fresh and 0 in self._bond.members:
            return self._store_lost()
        return None

    def _store_lost(self) -> Verdict:
        if self._control.board.fresh:
            return self.failure([0], "rank 0, which holds the job's store, has failed or been killed")
        return self.failure([], "the process that holds torch.distributed's store has gone")

    def breakdown(self, cause: Exception) -> Verdict:
        board = self._control.board
        if verdict := self.desertion():
            return verdict
        if isinstance(cause, StoreLostError):
            return self._store_lost()
        if (first := board.first_to_fail()) is not None:
            return self.failure([first], diagnosis.explain_departures(board.departures([first])))
        backend = self._bond.builder.backend
        needed = range(backend.size) if backend.makes_everywhere else self._bond.members
        silent = sorted(rank for rank, report in self._control.agent.inquire(needed).items() if report is None)
        who = f"contact with {name_ranks(silent)} is lost, and " if silent else ""
        return self.failure(silent, f"{who}{backend.name} raised {summarize(cause)}")

    def timeout(self, urgent: Call) -> Verdict:
        control, awaited = self._control, [*self._bond.members, *self._helpers]
        self._lane.timed_out = self._call
        reports = control.agent.inquire(awaited, diagnosis.awaited_in)
        overdue = time.monotonic() - urgent.deadline.at
        missing = diagnosis.missing_from(diagnosis.activity(self._lane, self._call), reports, overdue)
        missing = [rank for rank in missing if rank != self._rank] or [r for r in self._helpers if reports[r] is None]
        advice = advice_for(self._bond).absence
        waiting = [its["lane"] for rank in missing if (report := reports[rank]) for its in report["calls"]]
        waiting = [name for name in waiting if name != self._lane.name]
        if len(self._bond.members) == 1 and self._bond.is_pair:
            missing, waiting, reason = [self._rank], [self._lane.name], "this rank has not sent it"
        elif control.clerk.is_stalled and control.board.fresh:
            missing = [0] if 0 in awaited else missing
            reason = "rank 0 does not answer, nor does the store that it holds, through which the others would"
        elif missing:
            reason = diagnosis.explain_absence(missing, reports, has_agent=control.board.fresh)
            if deadlock := diagnosis.explain_deadlock(self._rank, reports):
                advice = f"{deadlock}\n{advice_for(self._bond).deadlock}"
        else:
            reason, advice = "every member has arrived, but the data is still on its way", "Raise the timeout."
        message = f"{self._call.title} timed out after {urgent.deadline.seconds:g} s: {reason}. {advice}"
        return Verdict(kind="timeout", number=self._call.number, ranks=missing, message=message, waiting=waiting)
