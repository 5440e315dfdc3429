"""Matching the calls of a job's ranks: where they diverge, and who keeps the others waiting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import TypeAlias

from .trace_files import REDUCTIONS, Record, Trace

Match: TypeAlias = dict[int, Record]
"""One call as each member recorded it, by world rank."""


class Run:
    """The traces of one world. Replicas, and the attempts of a restarted job, are separate runs."""

    def __init__(self, traces: Iterable[Trace]) -> None:
        self.traces = {trace["rank"]: trace for trace in sorted(traces, key=lambda trace: trace["rank"])}
        first = next(iter(self.traces.values()))
        self.job, self.backend, self.job_ranks = first["job"], first["backend"], first["job_ranks"]
        matches: dict[tuple[str, str | None, int], Match] = {}
        for rank, trace in self.traces.items():
            for call in trace["calls"]:
                if _involves_peers(call):
                    matches.setdefault((call["group"], call["making"], call["number"]), {})[rank] = call
        self._matches = sorted(matches.values(), key=started)

    def ids(self, ranks: Iterable[int]) -> list[int]:
        return [self.job_ranks[rank] for rank in ranks]

    def without_trace(self) -> list[int]:
        return [rank for rank in range(len(self.job_ranks)) if rank not in self.traces]

    def first_divergence(self) -> Match | None:
        """A call that ended badly, that a member has not reached, or that members made differently.

        A completed call that a member's trace lacks is no divergence: its ring has moved on, or was dumped earlier.
        """
        for match in self._matches:
            states = {call["state"] for call in match.values()}
            if states - {"completed", "running"} or len({_signature(call) for call in match.values()}) > 1:
                return match
            if "completed" not in states and absent_from(match):
                return match
        return None

    def likely_cause(self, divergence: Match) -> Match | None:
        """The first earlier reduction on that group that its members made from different lines.

        After a rank skips a call, those that follow still match if they look alike, and only the last one fails.
        """
        last = next(iter(divergence.values()))
        for match in self._matches[: self._matches.index(divergence)]:
            call, lines = next(iter(match.values())), {_line(each) for each in match.values()}
            if call["group"] == last["group"] and call["operation"] in REDUCTIONS and len(lines) > 1:
                return match
        return None

    def waited_for(self) -> dict[int, float]:
        """For each rank, the seconds that others spent waiting for it."""
        seconds: dict[int, float] = defaultdict(float)
        for match in self._matches:
            # Durations only, since clocks differ between hosts: the last to come is the one that waits least.
            waits = {rank: self._wait(rank, call) for rank, call in match.items()}
            late = [rank for rank, call in match.items() if call["state"] == "broken"] or absent_from(match)
            if not any(call["met"] or call["state"] == "completed" for call in match.values()):
                for rank in late:
                    seconds[rank] += sum(waits.values()) / len(late)
            elif not absent_from(match):
                last = min(waits, key=waits.__getitem__)
                seconds[last] += sum(wait - waits[last] for wait in waits.values())
        return seconds

    def _wait(self, rank: int, call: Record) -> float:
        return (call["met"] or call["ended"] or self.traces[rank]["written"]) - (call["began"] or call["called"])


def runs(traces: Iterable[Trace]) -> list[Run]:
    by_job: dict[tuple[tuple[int, ...], str], list[Trace]] = {}
    for trace in sorted(traces, key=lambda trace: (trace["job_ranks"], trace["written"])):
        by_job.setdefault((tuple(trace["job_ranks"]), trace["job"]), []).append(trace)
    return [Run(each) for each in by_job.values()]


def started(match: Match) -> float:
    return min(call["called"] for call in match.values())


def absent_from(match: Match) -> list[int]:
    return sorted(set(next(iter(match.values()))["ranks"]) - match.keys())


def _involves_peers(call: Record) -> bool:
    if len(call["ranks"]) == 1 or call["state"] == "queued":
        return False
    return call["state"] != "completed" or bool(call["making"] and call["number"])


def _line(call: Record) -> tuple[str, int]:
    return PurePath(call["file"]).name, call["line"]  # hosts may keep the program in different folders


def _signature(call: Record) -> str:
    operation = "send" if call["operation"] == "recv" else call["operation"]
    return repr((operation, call["ranks"], sorted(call["arguments"].items())))
