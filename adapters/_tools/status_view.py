"""A job's status for the terminal, and as JSON."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple, TextIO

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from .._communicator.snapshot import Place, Stack
from .._errors import printable
from .status_verdict import FAILED, RankState, Status, with_source

_COLOURS = {"healthy": "green", "straggler": "yellow", "stuck": "red", "deadlock": "red"}
_BARS = {"computing": "green", "waiting": "red", "transferring": "blue"}
_BAR_WIDTH = 10
_RANK_ROWS = 10
_SITE_ROWS = 6
_RUNS_LISTED = 4
_ALIKE = 0.15
_WIDTH_OF_A_PIPE = 200


class SiteRow(NamedTuple):
    operation: str
    place: Place
    seconds: float  # the mean over the ranks that make the call
    calls: int  # the most on one rank, and likewise
    nbytes: int


def console_for(stream: TextIO) -> Console:
    return Console(file=stream, width=None if stream.isatty() else _WIDTH_OF_A_PIPE, highlight=False)


def show(parts: Iterable[RenderableType], stream: TextIO) -> None:
    """In one write, so that other ranks' output cannot get in between."""
    console = console_for(stream)
    with console.capture() as captured:
        for part in parts:
            console.print(part, soft_wrap=not console.is_terminal)
    text = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    print(text.encode(console.encoding, "backslashreplace").decode(console.encoding), end="", file=stream, flush=True)


def headline(status: Status) -> Text:
    verdict = status.verdict
    reason = "\n  rank ".join(map(printable, verdict.reason.split("\n  rank ")))
    return Text.assemble((f"{verdict.kind.capitalize()}:", f"bold {_COLOURS[verdict.kind]}"), f" {reason}")


def describe_job(status: Status) -> str:
    hosts, size = len({each.host for each in status.ranks} - {None}), status.answers.size
    command = next((f" ({each.command})" for each in status.snapshots.values() if each.command), "")
    return printable(
        f"Job {status.answers.id}{command}: {size} rank{'s' * (size > 1)} on {hosts} host{'s' * (hosts > 1)}"
    )


def summary(status: Status, stream: TextIO) -> Iterator[RenderableType]:
    yield headline(status)
    if status.verdict.advice:
        yield Text(printable(status.verdict.advice))
    yield Text(f"\n{describe_job(status)}", style="bold")
    yield from (Text(printable(change)) for change in _changes(status))
    yield _ranks_table(status, "#" if console_for(stream).options.ascii_only else "█")
    if rows := sites(status):
        yield Text()
        yield _sites_table(rows)
    yield from _stacks(status)


def listing(statuses: Sequence[Status]) -> Iterator[RenderableType]:
    yield Text(f"{len(statuses)} jobs are running. `rankgroup status JOB` shows one of them.")
    for status in statuses:
        yield Text(f"\n{describe_job(status)}", style="bold")
        yield headline(status)


def as_dict(status: Status) -> dict[str, Any]:
    def where(place: Place | None) -> dict[str, Any]:
        return {"file": place and place.file, "line": place and place.line}

    def of_rank(each: RankState) -> dict[str, Any]:
        times = status.times.ranks.get(each.rank)
        shares = {name: round(getattr(times, name), 3) for name in _BARS} if times else {}
        own = {"rank": each.rank, "host": each.host, "pid": each.pid, "state": each.state, **where(each.place)}
        stacks = status.snapshots[each.rank].stacks if times else []
        frames = {stack.thread: [{"function": name, **where(at)} for name, at in stack.frames] for stack in stacks}
        return {
            **own,
            "seconds": each.seconds and round(each.seconds, 3),
            **shares,
            **({"stacks": frames} if frames else {}),
        }

    verdict = status.verdict
    return {
        "id": status.answers.id,
        "ranks": [*map(of_rank, status.ranks)],
        "verdict": {"kind": verdict.kind, "ranks": verdict.ranks, **where(verdict.place), "reason": verdict.reason},
        "changes": _changes(status),
        "sites": [
            {
                "operation": row.operation,
                **where(row.place),
                "seconds": row.seconds,
                "calls": row.calls,
                "bytes": row.nbytes,
            }
            for row in sites(status)
        ],
    }


def sites(status: Status) -> list[SiteRow]:
    """The most time first. Hosts may keep the program in different folders."""
    by_site: dict[tuple[str, str], list[SiteRow]] = {}
    for rank, snapshot in status.snapshots.items():
        for total in snapshot.history.totals:
            seconds = total.seconds + status.times.ranks[rank].unseen_waits[total.id] * status.times.seconds_per_tick
            if total.calls:
                row = SiteRow(total.operation, total.place, seconds, total.calls, total.nbytes)
                by_site.setdefault((total.operation, str(total.place)), []).append(row)
    rows = [
        rows[0]._replace(
            seconds=fmean(row.seconds for row in rows),
            calls=max(row.calls for row in rows),
            nbytes=max(row.nbytes for row in rows),
        )
        for rows in by_site.values()
    ]
    return sorted(rows, key=lambda row: (-row.seconds, -row.calls))


def show_ranks(ranks: Iterable[int]) -> str:
    """`0-1, 3-511`."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])]
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_RUNS_LISTED]]
    rest = sum(map(len, runs[_RUNS_LISTED:]))
    return ", ".join(words) + (f" and {rest} more" if rest else "")


def _changes(status: Status) -> list[str]:
    return next((each.changes for each in status.snapshots.values()), [])


def _where(status: Status, each: RankState) -> str:
    """A rank that keeps making calls is shown where it mostly is, since its line of the moment is chance."""
    if each.rank not in status.snapshots or each.state == FAILED:
        return f"{each.state}; {each.detail}" if each.detail else each.state
    if (each.seconds or 0) >= 1 and each.state != "finished":
        return f"{each.state} at {with_source(each.place)}"
    shares = Counter(status.shares_by_place([each.rank])).most_common(1)
    return f"mostly at {with_source(shares[0][0])}" if shares else each.state


def _alike_ranks(status: Status) -> list[tuple[list[int], str]]:
    """Those at fault first, then the rarest."""
    times, groups = status.times.ranks, list[tuple[list[int], str]]()
    latest: dict[tuple[bool, str], list[int]] = {}
    for each in sorted(status.ranks, key=lambda each: times[each.rank].waiting if each.rank in times else 0):
        key = each.rank in status.verdict.ranks, _where(status, each)
        if key not in latest or (
            each.rank in times and times[each.rank].waiting > times[latest[key][0]].waiting + _ALIKE
        ):
            latest[key] = []
            groups.append((latest[key], key[1]))
        latest[key].append(each.rank)
    groups.sort(key=lambda group: (group[0][0] not in status.verdict.ranks, len(group[0]), min(group[0])))
    if len(groups) > _RANK_ROWS:
        groups[_RANK_ROWS - 1 :] = [([rank for ranks, _ in groups[_RANK_ROWS - 1 :] for rank in ranks], "elsewhere")]
    return groups


def _ranks_table(status: Status, block: str) -> Table:
    table = Table("Ranks", *map(str.capitalize, _BARS), "Where", box=None, pad_edge=False)
    for ranks, where in _alike_ranks(status):
        times = [status.times.ranks[rank] for rank in ranks if rank in status.times.ranks]
        bars = [
            Text.assemble(f"{share:4.0%} ", (block * round(share * _BAR_WIDTH), colour))
            for name, colour in _BARS.items()
            for share in [fmean(getattr(each, name) for each in times) if times else 0.0]
        ]
        style = "bold" if ranks[0] in status.verdict.ranks else ""
        table.add_row(Text(show_ranks(ranks), style), *(bars if times else [""] * 3), Text(printable(where), style))
    return table


def _sites_table(rows: Sequence[SiteRow]) -> Table:
    numbers = (Column(name, justify="right") for name in ("Seconds", "Calls", "Bytes"))
    table = Table(*numbers, "Call", box=None, pad_edge=False)
    for row in rows[:_SITE_ROWS]:
        call = Text(printable(f"{row.operation} at {row.place}"))
        table.add_row(f"{row.seconds:.2f}", f"{row.calls:,}", decimal(row.nbytes), call)
    return table


def _stacks(status: Status) -> Iterator[Text]:
    alike: dict[Stack, list[int]] = {}
    for rank, snapshot in status.snapshots.items():
        for stack in snapshot.stacks:
            alike.setdefault(stack, []).append(rank)
    for stack, ranks in sorted(alike.items(), key=lambda item: (not {*item[1]} & {*status.verdict.ranks}, item[1])):
        yield Text(f"\nRank{'s' * (len(ranks) > 1)} {show_ranks(ranks)}, {printable(stack.thread)}:", "bold")
        for function, place in stack.frames:
            file = os.path.join(*place.file.split(os.sep)[-2:])
            yield Text(printable(f"  {file}:{place.line} in {function}: {place.source}"))
