"""From the ranks' reports to who is missing, and why."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from .._base.errors import name_ranks
from .._control.notices import Activity, Departure, Report

Reports: TypeAlias = Mapping[int, Report | None]

_PLURAL = {"is": "are", "does": "do"}


def missing_from(call: Activity, reports: Reports, overdue: float = 0.0) -> list[int]:
    """The members that had not reached the call `overdue` seconds ago, or do not say."""

    def arrived(report: Report | None) -> bool:
        if report is None or report["begun"].get(call["group"], 0) < call["number"]:
            return False
        same = (call["group"], call["number"])
        return not any((its["group"], its["number"]) == same and its["age"] < overdue for its in report["calls"])

    return [rank for rank in call["members"] if not arrived(reports.get(rank))]


def explain_absence(missing: Iterable[int], reports: Reports, *, has_agent: bool) -> str:
    by_state: dict[tuple[str, str], list[int]] = {}
    for rank in missing:
        by_state.setdefault(_whereabouts(reports.get(rank), has_agent), []).append(rank)
    return "; ".join(
        f"{name_ranks(ranks)} {verb if len(ranks) == 1 else _PLURAL[verb]} {rest}"
        for (verb, rest), ranks in by_state.items()
    )


def explain_departures(departures: Mapping[int, Departure]) -> str:
    return "; ".join(
        f"rank {rank} raised {each['failure']}" if each["failure"] else f"rank {rank} has shut down"
        for rank, each in departures.items()
    )


def _whereabouts(report: Report | None, has_agent: bool) -> tuple[str, str]:
    if report is None and has_agent:
        return "does", "not answer (stopped, cut off, or in code that holds the GIL)"
    if report is None:
        return "is", "not in any rankgroup call (after rankgroup.init() a rank can also say where it is)"
    if report["calls"]:
        return "is", "in " + " and in ".join(f"{call['title']}, at {call['site']}" for call in report["calls"])
    return "is", f"outside rankgroup, at {report['line']}"
