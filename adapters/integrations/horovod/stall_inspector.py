"""Finding out why an operation has not run yet. As in Horovod, a late rank draws a warning, and is waited for.

An operation fails only in a deadlock, or at a deadline that the user has set.
"""

import math
import os
import time

from ..._api.job import Job
from ..._communicator import stalls, wait_graph
from ..._communicator.call import Call
from ..._communicator.wait_graph import Reports, Step
from ..._communicator.watchdog import Watchdog
from ..._errors import name_ranks, show_group
from ..._membership.records import Activity, Failure
from .negotiation import Request

# Asking costs the store a request for each rank, so the ranks of a large set begin one after another.
_FIRST_LOOK = 1.0
_DELAY_FOR_EACH_POSITION = 0.125
_SECONDS_TO_CONFIRM = 0.25

_SECONDS_OF_DEADLOCK = 3.0
_SECONDS_WITH_THREADS = 60.0  # another thread of the program may still submit what the peers wait for


def _read_seconds(variable: str) -> float:
    text = os.environ.get(variable, "").strip() or "0"
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"hvd.init: {variable} must be a number from 0 up, got {text!r}")
    return float(text)


def activity_of(request: Request, communicator: str, ranks: tuple[int, ...], waiting_since: float) -> Activity:
    """A name is a sequence of one call. `waiting_since` is 0 unless the program is waiting for it."""
    age = time.monotonic() - (waiting_since or request.submitted)
    return Activity(
        title=f"{request.key} on {show_group(ranks)}",
        site=str(request.site),
        communicator=communicator,
        sequence=f"{communicator}/{request.key}",
        members=list(ranks),
        number=1,
        age=min(age, _FIRST_LOOK) if request.is_wait_optional else age,  # so that no peer fails because of it
        waited=age if waiting_since else 0.0,
        blocks=bool(waiting_since),
        has_met=False,
    )


class StallInspector:
    """For one process set. The thread that runs the rounds calls it, since it is the one that waits for the peers."""

    def __init__(self, job: Job, ranks: tuple[int, ...]) -> None:
        self._ranks, self._rank = ranks, job.rank
        self._control = job.communicators.control
        self._warning_seconds = _read_seconds("HOROVOD_STALL_CHECK_TIME_SECONDS") or job.settings.warn_after
        self.timeout = _read_seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS") or math.inf
        if _read_seconds("HOROVOD_STALL_CHECK_DISABLE"):
            self._warning_seconds = self.timeout = math.inf
        if job.settings.is_timeout_given:
            self.timeout = job.settings.timeout
        self._delay = _FIRST_LOOK + _DELAY_FOR_EACH_POSITION * ranks.index(job.rank)
        self._looked = self._warned = 0.0
        self._suspected: list[tuple[int, int, str]] = []  # the cycle that the previous look has found

    def inspect(self, call: Call, watchdog: Watchdog, stalled: Request, since: float) -> None:
        """`stalled` has made no progress `since` then. Raises, having told the peers, if it should fail."""
        now = time.monotonic()
        is_overdue = now >= since + self.timeout
        needs_warning = self._warned < since <= now - self._warning_seconds
        # The looks get rarer, since the last rank to enter a deadlock finds it anyway.
        pause = _SECONDS_TO_CONFIRM if self._suspected else self._looked - since
        if not (is_overdue or needs_warning or now >= max(since + self._delay, self._looked + pause)):
            return

        reports = wait_graph.collect(self._control.agent, self._ranks)
        self._looked = time.monotonic()
        self._warned = now if needs_warning else self._warned
        own = activity_of(stalled, call.sequence, self._ranks, 0.0)
        missing = wait_graph.missing_from(own, reports)
        deadlock = self._confirm(wait_graph.find_deadlock(self._rank, reports))
        if not missing:
            return
        where = wait_graph.explain_absence(missing, reports, self._control.status.silence_message)
        is_deferred = any(report and own["sequence"] in report["deferred"] for report in reports.values())
        if stalled.is_wait_optional and (deadlock or is_deferred):
            stalled.is_wait_cancelled = True
        elif _is_final(deadlock, reports) or is_overdue:
            reason = wait_graph.explain_deadlock(deadlock) if deadlock else f"The timeout is {self.timeout:g} s."
            message = f"{name_ranks(missing)} did not submit {stalled.key} in time: {where}. {reason}"
            # Those that are waiting for another name are not to be told that they came late.
            is_waiting = any(report and report["calls"] for report in map(reports.get, missing))
            waiting = [call.sequence] if is_waiting else []
            failure = Failure(kind="timeout", number=call.number, ranks=missing, message=message, waiting=waiting)
            raise watchdog.fail_with(failure)
        elif needs_warning and self._rank == min({*self._ranks} - {*missing}):
            stalls.warn(self._control, own, now - since, is_running=False, occasion=call.number)

    def _confirm(self, cycle: list[Step]) -> list[Step]:
        """The ranks do not report at the same instant, so a cycle counts only if the same waits are seen twice."""
        previous, self._suspected = self._suspected, [(rank, peer, call["sequence"]) for rank, peer, call in cycle]
        is_old = all(step.call["age"] > _SECONDS_TO_CONFIRM for step in cycle)
        return cycle if is_old and previous == self._suspected else []


def _is_final(deadlock: list[Step], reports: Reports) -> bool:
    has_threads = any(report and report["has_threads"] for report in (reports[step.rank] for step in deadlock))
    patience = _SECONDS_WITH_THREADS if has_threads else _SECONDS_OF_DEADLOCK
    return bool(deadlock) and all(step.call["age"] > patience for step in deadlock)
