"""Finding out why an operation has not run yet. As in Horovod, a late rank draws a warning, and is waited for.

An operation fails only in a deadlock, or at a deadline that the user has set.
"""

from __future__ import annotations

import math
import os
import time
from typing import NamedTuple

from ..._api.settings import Settings
from ..._communicator import wait_graph
from ..._communicator.call import Call
from ..._communicator.wait_graph import Reports, Step
from ..._communicator.watchdog import Watchdog
from ..._errors import log, name_ranks, show_group
from ..._membership.control_plane import ControlPlane
from ..._membership.records import Activity, Failure
from .submission import Submission

# Asking costs the store a request for each rank, so the ranks of a large set begin one after another.
_FIRST_LOOK = 1.0
_DELAY_FOR_EACH_POSITION = 0.125
_SECONDS_TO_CONFIRM = 0.25

_SECONDS_OF_DEADLOCK = 3.0
_SECONDS_WITH_THREADS = 60.0  # another thread of the program may still submit what the peers wait for


class Limits(NamedTuple):
    """In seconds from an operation's submission."""

    warning: float
    deadline: float

    @classmethod
    def read(cls, settings: Settings) -> Limits:
        is_off = _read_seconds("HOROVOD_STALL_CHECK_DISABLE")
        warning = _read_seconds("HOROVOD_STALL_CHECK_TIME_SECONDS") or 60.0
        deadline = _read_seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS") or math.inf
        if is_off:
            warning = deadline = math.inf
        return cls(warning, settings.timeout if settings.is_timeout_given else deadline)


def _read_seconds(variable: str) -> float:
    text = os.environ.get(variable, "").strip() or "0"
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"hvd.init: {variable} must be a number from 0 up, got {text!r}")
    return float(text)


def activity_of(submission: Submission, communicator: str, ranks: tuple[int, ...], waiting_since: float) -> Activity:
    """A name is a sequence of one call. `waiting_since` is 0 unless the program is waiting for it."""
    age = time.monotonic() - (waiting_since or submission.submitted)
    return Activity(
        title=f"{submission.key} on {show_group(ranks)}",
        site=str(submission.site),
        communicator=communicator,
        sequence=f"{communicator}/{submission.key}",
        members=list(ranks),
        number=1,
        age=min(age, _FIRST_LOOK) if submission.is_wait_optional else age,  # so that no peer fails because of it
        blocks=bool(waiting_since),
        has_met=False,
    )


class StallInspector:
    """For one process set. The thread that runs the rounds calls it, since it is the one that waits for the peers."""

    def __init__(self, limits: Limits, ranks: tuple[int, ...], rank: int) -> None:
        self._limits, self._ranks, self._rank = limits, ranks, rank
        self._delay = _FIRST_LOOK + _DELAY_FOR_EACH_POSITION * ranks.index(rank)
        self._looked = self._warned = 0.0
        self._suspected: list[tuple[int, int, str]] = []  # the cycle that the previous look has found

    def inspect(self, control: ControlPlane, call: Call, watchdog: Watchdog, stalled: Submission, since: float) -> None:
        """`stalled` has made no progress `since` then. Raises, having told the peers, if it should fail."""
        now, limits = time.monotonic(), self._limits
        is_overdue = now >= since + limits.deadline
        needs_warning = now >= max(since, self._warned) + limits.warning
        # The looks get rarer, since the last rank to enter a deadlock finds it anyway.
        pause = _SECONDS_TO_CONFIRM if self._suspected else self._looked - since
        if not (is_overdue or needs_warning or now >= max(since + self._delay, self._looked + pause)):
            return

        reports = control.agent.collect_reports(self._ranks, wait_graph.awaited_in)
        self._looked = time.monotonic()
        own = activity_of(stalled, call.sequence, self._ranks, 0.0)
        missing = wait_graph.missing_from(own, reports)
        deadlock = self._confirm(wait_graph.find_deadlock(self._rank, reports))
        if not missing:
            return
        where = wait_graph.explain_absence(missing, reports, control.status.silence_message)
        is_deferred = any(report and own["sequence"] in report["deferred"] for report in reports.values())
        if stalled.is_wait_optional and (deadlock or is_deferred):
            stalled.is_wait_cancelled = True
        elif _is_final(deadlock, reports) or is_overdue:
            reason = wait_graph.explain_deadlock(deadlock) if deadlock else f"The timeout is {limits.deadline:g} s."
            message = f"{name_ranks(missing)} did not submit {stalled.key} in time: {where}. {reason}"
            # Those that are waiting for another name are not to be told that they came late.
            is_waiting = any(report and report["calls"] for report in map(reports.get, missing))
            waiting = [call.sequence] if is_waiting else []
            failure = Failure(kind="timeout", number=call.number, ranks=missing, message=message, waiting=waiting)
            raise watchdog.fail_with(failure)
        elif needs_warning:
            self._warned = now
            if self._rank == min({*self._ranks} - {*missing}):  # once for the whole set
                message = "rankgroup: %s, at %s, has waited %.0f s for %s, and goes on waiting: %s."
                log.warning(message, own["title"], own["site"], now - since, name_ranks(missing), where)

    def _confirm(self, cycle: list[Step]) -> list[Step]:
        """The ranks do not report at the same instant, so a cycle counts only if the same waits are seen twice."""
        previous, self._suspected = self._suspected, [(rank, peer, call["sequence"]) for rank, peer, call in cycle]
        is_old = all(step.call["age"] > _SECONDS_TO_CONFIRM for step in cycle)
        return cycle if is_old and previous == self._suspected else []


def _is_final(deadlock: list[Step], reports: Reports) -> bool:
    has_threads = any(report and report["has_threads"] for report in (reports[step.rank] for step in deadlock))
    patience = _SECONDS_WITH_THREADS if has_threads else _SECONDS_OF_DEADLOCK
    return bool(deadlock) and all(step.call["age"] > patience for step in deadlock)
