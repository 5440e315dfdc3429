"""`rankgroup trace --html`: one page with the verdict and a timeline. It has no script, and loads nothing."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from .._call_site import Site
from .._communicator import trace_report
from .._communicator.snapshot import TICK, WINDOW, History, Place, Progress, Snapshot, Span, Total
from .._communicator.trace_files import STOCK, Record, Trace
from .._communicator.trace_report import Run
from .._errors import printable, show_group
from .._membership.records import Activity, Report
from .status_asking import Answers
from .status_verdict import Status
from .status_view import headline, sites

_COLUMNS = 1200  # of the timeline. Calls that are shorter than one are merged
_SITE_ROWS = 12
_UNFINISHED = ("running", "timed out")

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>rankgroup trace</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; max-width: 72rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.25rem; white-space: pre-wrap; border-left: 6px solid #d1242f; padding-left: .75rem }
h1.healthy { border-color: #1a7f37 } h1.straggler { border-color: #d4a72c }
h2 { font-size: 1rem; margin: 1.5rem 0 .5rem } pre { overflow-x: auto }
.rows { display: grid; grid-template-columns: max-content 1fr max-content; gap: 3px .75rem; align-items: center }
.rows svg { width: 100%; height: 22px; display: block; background: #e6eaef }
.axis { grid-column: 2; display: flex; justify-content: space-between; color: #59636e }
.w { fill: #d1242f; background: #d1242f } .t { fill: #0969da; background: #0969da } .c { background: #e6eaef }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em } .late { font-weight: 700 }
th, td { padding: .1rem 1.25rem .1rem 0; text-align: right } th:last-child, td:last-child { text-align: left }
</style>
"""


def page(runs: Sequence[Run]) -> str:
    report = "\n".join(map(_text, trace_report.report(runs)))
    return "".join(
        [_PAGE, *(part for run in runs for part in _section(run)), f"<h2>Calls</h2><pre>{report}</pre></html>"]
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _section(run: Run) -> Iterator[str]:
    traces = run.traces.values()
    # Only the time that every rank's ring covers can be compared.
    start = max(min((call["called"] for call in trace["calls"]), default=0) for trace in traces)
    end = max(trace["written"] for trace in traces)
    start = min(start or end, end - TICK)
    answers = Answers(run.job, len(run.job_ranks), {trace["rank"]: _snapshot(trace, start, end) for trace in traces})
    answers.unreached.update(run.without_trace() if not _is_awaited(run) else ())
    has_timed_out = any(call["state"] == "timed out" for trace in traces for call in trace["calls"][-8:])
    status = Status(answers, is_whole_job=True, has_timed_out=has_timed_out)

    kind, verdict = status.verdict.kind, headline(status).plain
    divergence = run.first_divergence() or {}
    if kind == "healthy" and (
        bad := [call for call in divergence.values() if call["state"] not in ("completed", "running")]
    ):
        kind, verdict = "stuck", printable(f"Failed: {bad[0]['operation']} at {_site(bad[0])} is {bad[0]['state']}.")
    yield f'<h1 class="{kind}">{escape(verdict)}</h1>'
    keys = "".join(f'<span class="key {name[0]}"></span>{name}' for name in ("computing", "waiting", "transferring"))
    yield f"<p>Job {_text(run.job)} on {_text(run.backend)}.{keys}</p>"
    yield '<div class="rows">'
    for rank, trace in run.traces.items():
        style = ' class="late"' if rank in status.verdict.ranks else ""
        yield f'<span{style} title="{_text(trace["host"])}">rank {run.job_ranks[rank]}</span>'
        yield f'<svg viewBox="0 0 {_COLUMNS} 1" preserveAspectRatio="none">'
        yield from _bars(run, trace, start, end)
        yield "</svg>"
        yield f"<span{style}>{status.times.ranks[rank].waiting:.0%} waiting</span>"
    marks = "".join(f"<span>{(end - start) * step / 5:.3g} s</span>" for step in range(6))
    yield f'<div class="axis">{marks}</div></div>'
    yield "<h2>Call sites</h2><table><tr><th>Seconds<th>Calls<th>Call"
    for row in sites(status)[:_SITE_ROWS]:
        yield f"<tr><td>{row.seconds:.3f}<td>{row.calls:,}<td>{_text(f'{row.operation} at {row.place}')}"
    yield "</table>"


def _is_awaited(run: Run) -> bool:
    """Whether a call is unfinished, so that a rank without a trace may be the one that it waits for."""
    return any(call["state"] in _UNFINISHED for trace in run.traces.values() for call in trace["calls"])


def _site(call: Record) -> Site:
    return Site(call["file"], call["line"])


def _blocked_since(call: Record) -> float | None:
    """None for an async call that the program has not waited for."""
    awaited = call.get("awaited", call["began"])
    return awaited and max(awaited, call["began"] or 0)


def _phases(run: Run, trace: Trace, call: Record) -> tuple[float, float, float]:
    """When the program began to wait, the members met, and the call ended. A stock backend shows only starts."""
    if (began := _blocked_since(call)) is None:
        return 0, 0, 0
    if call["making"] == STOCK and call["state"] == "completed":
        met = max((each["called"] for each in run.match_of(call).values()), default=began)
        return began, met, met
    ended = call["ended"] or trace["written"]
    return began, max(call["met"] or ended, began), ended


def _bars(run: Run, trace: Trace, start: float, end: float) -> Iterator[str]:
    """Each column shows what the rank did at its middle, so that many short calls add up rightly."""
    scale = _COLUMNS / (end - start)
    bars = []
    for call in trace["calls"]:
        if call["began"] is not None:
            began, met, ended = (round(max(each - start, 0) * scale) for each in _phases(run, trace, call))
            for style, left, right in (("t", met, ended), ("w", began, met)):
                if left < right:
                    title = f"{trace_report.describe(run, call)} at {_site(call)}: {call['state']}"
                    shape = f'class="{style}" x="{left}" width="{right - left}" height="1"'
                    bars.append(f"<rect {shape}><title>{_text(title)}</title></rect>")
    yield from sorted(bars)  # waiting is drawn last, on top


def _snapshot(trace: Trace, start: float, end: float) -> Snapshot:
    """What the rank would have answered when it wrote the trace."""
    first, last = _tick(start), _tick(end)
    history = History(first, last, max((last - first) // WINDOW, 1), {}, [], {}, [])
    report = Report(calls=[], observed=[], begun={}, joined=[], deferred=[], line=trace["line"], has_threads=False)
    totals: dict[tuple[str, Site], Total] = {}
    observed: dict[str, Activity] = {}
    for call in sorted((each for each in trace["calls"] if each["began"]), key=lambda each: each["began"] or 0):
        name, began, ended = call["group"], call["began"] or 0, call["ended"] or trace["written"]
        history.members[name], report["begun"][name] = call["ranks"], call["number"]
        place = Place(call["file"], call["line"])
        total = totals.setdefault((call["operation"], _site(call)), Total(len(totals), call["operation"], place))
        total.calls += 1
        since = _blocked_since(call)
        if call["making"] == STOCK:
            progress = history.progress.setdefault(name, Progress())
            progress.made[_tick(began)] = call["number"]
            if since:
                progress.awaited[_tick(since)] = call["number"], total.id
                observed[name] = _activity(call, trace["written"] - since)
            continue
        total.seconds += ended - began
        report["calls"] = [each for each in report["calls"] if each["sequence"] != name]
        if since and call["state"] in _UNFINISHED:
            report["calls"].append(_activity(call, ended - since))
        if since and since < ended and call["state"] != "running":
            history.spans.append(Span(name, _tick(since), _tick(max(call["met"] or ended, since)), _tick(ended)))
    report["observed"], history.totals = [*observed.values()], [*totals.values()]
    file, _, line = trace["line"].rpartition(":")
    place = Place(file, int(line)) if line.isdecimal() else Place("", 0)
    return Snapshot(trace["rank"], trace["host"], 0, "", False, report, history, place)


def _activity(call: Record, seconds: float) -> Activity:
    return Activity(
        title=f"{call['operation']} #{call['number']} on {show_group(call['ranks'])}",
        site=str(_site(call)),
        communicator=call["group"],
        sequence=call["group"],
        members=call["ranks"],
        number=call["number"],
        age=seconds,
        waited=seconds,
        blocks=True,
        has_met=bool(call["met"]),
    )


def _tick(moment: float) -> int:
    return math.ceil(moment / TICK)
