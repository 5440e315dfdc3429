"""Reading a job's traces together: where its ranks diverge, who keeps the others waiting, and a timeline.

In what is printed, ranks appear as their job-wide ids.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, TypeAlias

from .._call_site import Site
from .._errors import name_ranks, show_group
from .trace_files import REDUCTIONS, Leaf, Record, Trace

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
        self._by_call = matches
        self._matches = sorted(matches.values(), key=started)

    def ids(self, ranks: Iterable[int]) -> list[int]:
        return [self.job_ranks[rank] for rank in ranks]

    def match_of(self, call: Record) -> Match:
        return self._by_call.get((call["group"], call["making"], call["number"]), {})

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


_LEAVES_SHOWN = 4


def report(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        calls = sum(len(trace["calls"]) for trace in run.traces.values())
        yield f"Job {run.job} on {run.backend}: {calls} calls from {name_ranks(run.ids(run.traces))}."
        if missing := run.without_trace():
            yield f"  No trace from {name_ranks(run.ids(missing))}."

    diverging = [(match, run) for run in runs if (match := run.first_divergence())]
    for match, run in sorted(diverging, key=lambda pair: started(pair[0])):
        yield ""
        where, cause = f" in job {run.job}" if len(runs) > 1 else "", run.likely_cause(match)
        yield from _divergence(run, cause or match, f"First divergence{where}")
        if cause:
            yield "The members made it from different lines, so one may have skipped a call."
            yield from _divergence(run, match, "It came to light at")
    if not diverging:
        yield ""
        yield "The ranks do not diverge on any recorded call."

    waits: dict[int, float] = {}
    for run in runs:
        for rank, seconds in run.waited_for().items():
            waits[run.job_ranks[rank]] = waits.get(run.job_ranks[rank], 0.0) + seconds
    if ranking := sorted(waits.items(), key=lambda pair: -pair[1]):
        (slowest, seconds), others = ranking[0], ", ".join(f"rank {rank}: {each:.3f} s" for rank, each in ranking[1:4])
        yield ""
        yield f"The others wait most for rank {slowest}: {seconds:.3f} s in all{f' ({others})' if others else ''}."


def describe(run: Run, call: Record) -> str:
    """`all_reduce(float32[4], op=sum, group=[0, 2])`, or `recv(tag=0, src=2)`."""
    leaves = [_leaf(leaf) for leaf in call["leaves"][:_LEAVES_SHOWN]]
    if call["leaf_count"] > len(leaves):
        leaves.append(f"... {call['leaf_count'] - len(leaves)} more")
    arguments = [f"{name}={value}" for name, value in call["arguments"].items() if name not in ("value", "line")]
    ids = run.ids(call["ranks"])
    peers = {"send": f"dst={ids[-1]}", "recv": f"src={ids[0]}"}
    arguments.append(peers.get(call["operation"], f"group={show_group(ids)}"))
    return f"{call['operation']}({', '.join(leaves + arguments)})"


def _divergence(run: Run, match: Match, heading: str) -> Iterator[str]:
    first = next(iter(match.values()))
    members = show_group(run.ids(sorted(first["ranks"])))
    yield f"{heading}: call #{first['number']} on {members} ({first['group']})."
    lines = {rank: f"{describe(run, call)} at {_site(call)}: {call['state']}" for rank, call in match.items()}
    structures = {call["arguments"]["value"] for call in match.values() if "value" in call["arguments"]}
    if len(structures) > len({describe(run, call) for call in match.values()}):  # they differ in what is not shown
        lines = {rank: f"{lines[rank]} (structure {call['arguments'].get('value')})" for rank, call in match.items()}
    lines |= {rank: _instead(run, rank) for rank in absent_from(match)}
    alike: dict[str, list[int]] = {}
    for rank in sorted(lines):
        alike.setdefault(lines[rank], []).append(rank)
    for line, ranks in alike.items():
        yield f"  {name_ranks(run.ids(ranks))}: {line}"


def _instead(run: Run, rank: int) -> str:
    trace = run.traces.get(rank)
    if trace is None:
        return "no trace"
    if not trace["calls"] or trace["calls"][-1]["state"] == "completed":
        return f"never made it; was at {trace['line']}"
    last = trace["calls"][-1]
    return f"never made it; its last call is {describe(run, last)} at {_site(last)}: {last['state']}"


def _site(call: Record) -> Site:
    return Site(call["file"], call["line"])


def _leaf(leaf: Leaf) -> str:
    if leaf["kind"] == "number":
        return "number"
    return f"{leaf['kind']} {leaf['dtype']}{leaf['shape']}".removeprefix("cpu ")


def timeline(runs: Sequence[Run]) -> dict[str, Any]:
    """A process for each rank, and in it a track for each group, on which calls cannot overlap."""
    traces = [(run, trace) for run in runs for trace in run.traces.values()]
    origin = min((call["called"] for _, trace in traces for call in trace["calls"]), default=0.0)
    events = [event for pid, (run, trace) in enumerate(traces, 1) for event in _events(run, trace, pid, origin)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(run: Run, trace: Trace, pid: int, origin: float) -> Iterator[dict[str, Any]]:
    def label(kind: str, tid: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}

    def span(name: str, tid: int, start: float, end: float, **arguments: Any) -> dict[str, Any]:
        first, last = round((start - origin) * 1e6), round((end - origin) * 1e6)
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": first, "dur": last - first, "args": arguments}

    yield label("process_name", 0, f"rank {run.job_ranks[trace['rank']]} on {trace['host']} (job {run.job})")
    tracks: dict[str, int] = {}
    for call in trace["calls"]:
        if call["began"] is None:
            continue
        if call["group"] not in tracks:
            tracks[call["group"]] = len(tracks) + 1
            yield label("thread_name", len(tracks), f"{show_group(run.ids(sorted(call['ranks'])))} {call['group']}")
        tid, end = tracks[call["group"]], call["ended"] or trace["written"]
        details = {"call": describe(run, call), "state": call["state"], "site": f"{call['file']}:{call['line']}"}
        yield span(call["operation"], tid, call["began"], end, number=call["number"], **details)
        if call["met"]:
            yield span("waiting for the members", tid, call["began"], call["met"])
