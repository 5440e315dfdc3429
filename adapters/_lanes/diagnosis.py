"""From the ranks' reports to who is missing, and why."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from .._base.errors import name_ranks
from .._control.notices import Activity, Departure, Report
from .lane import Call, Lane

Reports: TypeAlias = Mapping[int, Report | None]

_PLURAL = {"is": "are", "does": "do"}

# The ranks of a deadlock time out together, and the first to do so must not vanish from the others' picture.
_LINGER = 1.0


def activity(lane: Lane, call: Call) -> Activity:
    main = threading.main_thread().ident
    return Activity(
        title=call.title,
        site=str(call.site),
        lane=lane.name,
        members=list(lane.bond.members),
        number=call.number,
        age=time.monotonic() - call.began,
        blocks=any(each.waiter == main for each in (call, *lane.calls.copy())),
    )


def activities(lanes: Iterable[Lane]) -> list[Activity]:
    found = []
    for lane in lanes:
        if lane.timed_out and time.monotonic() - lane.timed_out.ended < _LINGER:
            found.append(activity(lane, lane.timed_out))
        elif lane.calls and lane.calls[0].state == "running":
            found.append(activity(lane, lane.calls[0]))
    return found


def awaited_in(report: Report) -> list[int]:
    return [rank for call in report["calls"] if call["blocks"] for rank in call["members"]]


def missing_from(call: Activity, reports: Reports, overdue: float = 0.0) -> list[int]:
    """The members that had not reached the call `overdue` seconds ago, or do not say."""

    def arrived(report: Report | None) -> bool:
        if report is None or report["begun"].get(call["lane"], 0) < call["number"]:
            return False
        same = (call["lane"], call["number"])
        return not any((its["lane"], its["number"]) == same and its["age"] < overdue for its in report["calls"])

    return [rank for rank in call["members"] if not arrived(reports.get(rank))]


def explain_absence(missing: Iterable[int], reports: Reports, *, has_agent: bool) -> str:
    by_state: dict[tuple[str, str], list[int]] = {}
    for rank in missing:
        by_state.setdefault(_whereabouts(reports.get(rank), has_agent), []).append(rank)
    return "; ".join(
        f"{name_ranks(ranks)} {verb if len(ranks) == 1 else _PLURAL[verb]} {rest}"
        for (verb, rest), ranks in by_state.items()
    )


def explain_deadlock(start: int, reports: Reports) -> str | None:
    """The nearest cycle of waits that `start` is in, or is stuck behind."""
    waits = {
        rank: {peer: call for call in report["calls"] if call["blocks"] for peer in missing_from(call, reports)}
        for rank, report in reports.items()
        if report
    }
    # From `start` any call counts: its own deadline has passed, whichever thread is waiting.
    own = reports[start]
    reach = [start, *(peer for call in (own["calls"] if own else ()) for peer in missing_from(call, reports))]
    for rank in reach:
        reach += [peer for peer in waits.get(rank, ()) if peer not in reach]
        if cycle := _cycle_through(rank, waits):
            steps = [
                f"\n  rank {waiter} waits for rank {peer} in {waits[waiter][peer]['title']}, "
                f"at {waits[waiter][peer]['site']}"
                for waiter, peer in zip(cycle, [*cycle[1:], rank], strict=True)
            ]
            return f"This is a deadlock:{''.join(steps)}"
    return None


def _cycle_through(start: int, waits: Mapping[int, Iterable[int]]) -> list[int] | None:
    paths = [[start]]
    seen = {start}
    for path in paths:
        for peer in waits.get(path[-1], ()):
            if peer == start and len(path) > 1:
                return path
            if peer not in seen:
                seen.add(peer)
                paths.append([*path, peer])
    return None


def explain_departures(departures: Mapping[int, Departure]) -> str:
    def explain(departure: Departure) -> str:
        if departure["failure"]:
            return departure["failure"]
        return f"has shut down, while handling {departure['handling']}" if departure["handling"] else "has shut down"

    return "; ".join(f"rank {rank} {explain(departure)}" for rank, departure in departures.items())


def _whereabouts(report: Report | None, has_agent: bool) -> tuple[str, str]:
    if report is None and has_agent:
        return "does", "not answer (stopped, cut off, or in code that holds the GIL)"
    if report is None:
        return "is", "not in any rankgroup call (after rankgroup.init() a rank can also say where it is)"
    if report["calls"]:
        return "is", "in " + " and in ".join(f"{call['title']}, at {call['site']}" for call in report["calls"])
    return "is", f"outside rankgroup, at {report['line']}"
