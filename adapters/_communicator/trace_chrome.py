"""Traces as a timeline in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._errors import show_group
from .trace_analysis import Run
from .trace_files import Trace
from .trace_report import describe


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
