"""`rankgroup status`."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .._communicator import trace_files
from .._communicator.snapshot import Address, Question, find_addresses
from .._errors import name_ranks
from .._waiting import Deadline
from .status_asking import start_asking

if TYPE_CHECKING:
    from rich.console import RenderableType

    from .status_verdict import Status

_SECONDS_TO_SAMPLE = 1.2
_SECONDS_BETWEEN_WORLDS = 2.0  # of an elastic job, which is not there meanwhile
_NO_JOB = "No job of yours that uses rankgroup is running on this host."


def run(arguments: argparse.Namespace) -> int:
    wanted = (arguments.job or "").strip().lower()
    if arguments.dump:
        return _dump(_addresses(wanted), arguments.dump)
    question = Question("snapshot", _SECONDS_TO_SAMPLE, stacks=arguments.stacks)
    with contextlib.suppress(KeyboardInterrupt):
        statuses = _ask(_addresses(wanted), question)
        if arguments.watch:
            _watch(statuses, wanted, question, as_json=arguments.json)
        else:
            _show(statuses, as_json=arguments.json)
    return 0


def _addresses(wanted: str) -> list[Address]:
    """A job may be named by the start of its id."""
    found = find_addresses()
    chosen = [each for each in found if each.job.startswith(wanted)]
    if wanted and not chosen:
        ids = ", ".join(sorted({each.job for each in found}))
        raise ProcessLookupError(
            f"there is no job {wanted!r} on this host; {f'there is {ids}' if ids else 'none runs'}"
        )
    return chosen


def _ask(addresses: list[Address], question: Question) -> "list[Status]":
    finish = start_asking(addresses, question)
    from . import status_view  # noqa: F401 (the slow imports, while the ranks are sampling)
    from .status_verdict import FINISHED, Status

    statuses = [*map(Status, finish())]
    # Rank 0 keeps an earlier job open for as long as a peer may need its store.
    return [status for status in statuses if any(each.state != FINISHED for each in status.ranks)]


def _lines(statuses: "list[Status]") -> "Iterable[RenderableType]":
    from . import status_view

    if len(statuses) == 1:
        return status_view.summary(statuses[0], sys.stdout)
    return status_view.listing(statuses) if statuses else [_NO_JOB]


def _show(statuses: "list[Status]", *, as_json: bool) -> None:
    from . import status_view

    if as_json:
        print(json.dumps({"jobs": [*map(status_view.as_dict, statuses)]}), flush=True)
    else:
        status_view.show(_lines(statuses), sys.stdout)


def _watch(statuses: "list[Status]", wanted: str, question: Question, *, as_json: bool) -> None:
    """Until no job is left. In a pipe, one status follows the other."""
    from rich.console import Group
    from rich.live import Live

    from .status_view import console_for

    console = console_for(sys.stdout)
    is_in_place = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False) if is_in_place else contextlib.nullcontext() as live:
        while statuses:
            if live:
                live.update(Group(*_lines(statuses)), refresh=True)
            else:
                _show(statuses, as_json=as_json)
                print(end="" if as_json else "\n")
            statuses, patience = [], Deadline(_SECONDS_BETWEEN_WORLDS)
            while not (statuses or patience.expired):
                pause = Deadline(question.seconds)
                statuses = _ask([each for each in find_addresses() if each.job.startswith(wanted)], question)
                time.sleep(pause.remaining)
    _show([], as_json=as_json)


def _dump(addresses: list[Address], folder: Path) -> int:
    jobs = start_asking(addresses, Question("trace"))()
    if not jobs:
        raise ProcessLookupError("no job of yours that uses rankgroup is running on this host")
    for job in jobs:
        for trace in job.traces.values():
            trace_files.write(trace, folder)
        print(f"Job {job.id}: wrote {len(job.traces)} of {job.size} traces to {folder}, for `rankgroup trace`.")
        if missing := sorted({*range(job.size)} - job.traces.keys()):
            print(f"  No answer from {name_ranks(missing)}.")
    return 0 if all(job.traces for job in jobs) else 1
