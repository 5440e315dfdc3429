"""Who is waiting for whom, worked out from the ranks' reports."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .._errors import name_ranks
from .._membership.agent import Agent
from .._membership.records import Activity, Report

Reports: TypeAlias = Mapping[int, Report | None]

_PLURAL = {"is": "are", "does": "do"}


class Step(NamedTuple):
    """One wait of a cycle."""

    rank: int
    peer: int
    call: Activity


def awaited_in(report: Report) -> list[int]:
    """The ranks that the reporting rank's main thread may be waiting for."""
    blocking = [call for call in report["calls"] if call["blocks"]]
    return [rank for call in blocking + report["observed"] for rank in call["members"]]


def collect(agent: Agent, ranks: Iterable[int]) -> Reports:
    """The reports of these ranks, and of those that they wait for. An observed call counts if a member lags behind."""
    reports = agent.collect_reports(ranks, awaited_in)
    for report in filter(None, reports.values()):
        open_calls = [call for call in report["observed"] if any(map(reports.get, missing_from(call, reports)))]
        firsts: dict[str, Activity] = {}
        for call in sorted(open_calls, key=lambda call: call["number"]):
            first = firsts.setdefault(call["sequence"], call)
            first["blocks"] |= call["blocks"] or call is open_calls[-1]  # the program's `wait` may not be seen
        report["calls"] += firsts.values()
    return reports


def missing_from(call: Activity, reports: Reports, seconds_ago: float = 0.0) -> list[int]:
    """The members that had not reached the call that long ago, or that do not report."""

    def had_arrived(report: Report | None) -> bool:
        if report and call["communicator"] in report["joined"]:
            return True
        if report is None or report["begun"].get(call["sequence"], 0) < call["number"]:
            return False
        ages = {(each["sequence"], each["number"]): each["age"] for each in report["calls"]}
        return ages.get((call["sequence"], call["number"]), seconds_ago) >= seconds_ago

    return [rank for rank in call["members"] if not had_arrived(reports.get(rank))]


def with_awaited(ranks: Iterable[int], reports: Reports) -> list[int]:
    """These ranks, and then those that they wait for, to the end of each chain."""
    found = dict.fromkeys(pending := [*ranks])
    for rank in pending:
        blocking = [call for call in report["calls"] if call["blocks"]] if (report := reports.get(rank)) else []
        pending += (new := sorted({peer for call in blocking for peer in missing_from(call, reports)} - found.keys()))
        found |= dict.fromkeys(new)
    return [*found]


def explain_absence(missing: Iterable[int], reports: Reports, if_silent: tuple[str, str]) -> str:
    """Where the missing ranks are, with those in the same place listed together."""
    by_place: dict[tuple[str, str], list[int]] = {}
    for rank in missing:
        report = reports.get(rank)
        by_place.setdefault(("is", _place(report)) if report else if_silent, []).append(rank)
    return "; ".join(
        f"{name_ranks(ranks)} {verb if len(ranks) == 1 else _PLURAL[verb]} {rest}"
        for (verb, rest), ranks in by_place.items()
    )


def explain_deadlock(cycle: Sequence[Step]) -> str:
    lines = [f"  rank {rank} waits for rank {peer} in {call['title']}, at {call['site']}" for rank, peer, call in cycle]
    return "\n".join(["This is a deadlock:", *lines])


def find_deadlock(start: int, reports: Reports) -> list[Step]:
    """The nearest cycle of waits that rank `start` is in, or is stuck behind."""
    waits = {
        rank: {peer: call for call in report["calls"] if call["blocks"] for peer in missing_from(call, reports)}
        for rank, report in reports.items()
        if report
    }
    # On `start` itself every call counts, whichever thread waits for it, since one of them has timed out.
    own = reports[start]
    reachable = [start, *(peer for call in (own["calls"] if own else ()) for peer in missing_from(call, reports))]
    for rank in reachable:
        reachable += [peer for peer in waits.get(rank, ()) if peer not in reachable]
        if cycle := cycle_through(rank, waits):
            peers = [*cycle[1:], rank]
            return [Step(waiter, peer, waits[waiter][peer]) for waiter, peer in zip(cycle, peers, strict=True)]
    return []


def cycle_through(start: int, waits: Mapping[int, Iterable[int]]) -> list[int] | None:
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


def _place(report: Report) -> str:
    if report["calls"]:
        return "in " + " and in ".join(f"{call['title']}, at {call['site']}" for call in report["calls"])
    return f"outside rankgroup, at {report['line']}"
