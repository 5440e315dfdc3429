"""What `rankgroup trace` prints. Ranks appear as their job-wide ids."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._call_site import Site
from .._errors import name_ranks, show_group
from .trace_analysis import Match, Run, absent_from, started
from .trace_files import Leaf, Record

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
