"""The flight recorder: a ring of this rank's recent calls, without their data."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from .._call_site import main_thread_site
from .._signals import reraise_if_from_handler
from . import trace_files
from .call import Call
from .statistics import Entry, Statistics

RING = 2000


class Recorder:
    def __init__(self, job: str, backend: str, rank: int, job_ranks: Sequence[int]) -> None:
        self._job = job
        self._backend = backend
        self._rank = rank
        self._job_ranks = job_ranks
        self._ring: deque[Entry] = deque(maxlen=RING)
        self.statistics = Statistics()
        self.unfinished_calls: Callable[[], Sequence[Call]] = list
        self._kept: list[Entry] | None = None

    def add(self, entry: Entry) -> None:
        self._ring.append(entry)
        if self._kept is not None:
            self._kept.append(entry)
        statistics = self.statistics
        statistics.uncounted.append(entry)
        if len(statistics.uncounted) >= statistics.batch:
            statistics.count_batch()

    def recent(self, count: int = RING) -> list[Call]:
        return [*map(_as_call, [*self._ring.copy()][-count:])]

    def trace(self) -> trace_files.Trace:
        """Unfinished calls are in it even if the ring has moved past them."""
        unfinished, recent = self.unfinished_calls(), dict.fromkeys(self.recent())
        return self._trace([*(call for call in unfinished if call not in recent), *recent])

    def dump(self, folder: Path) -> Path:
        return trace_files.write(self.trace(), folder)

    def start_keeping_all(self) -> None:
        """Also keep the calls that the ring has no room for, until `stop_keeping_all` returns them."""
        self._kept = []

    def stop_keeping_all(self) -> trace_files.Trace:
        kept, self._kept = self._kept or [], None
        return self._trace([*map(_as_call, kept)])

    def _trace(self, calls: Sequence[Call]) -> trace_files.Trace:
        to_epoch = time.time() - time.monotonic()
        return trace_files.Trace(
            format=trace_files.FORMAT,
            version=trace_files.VERSION,
            job=self._job,
            backend=self._backend,
            host=socket.gethostname(),
            rank=self._rank,
            job_ranks=list(self._job_ranks),
            calls=[_record(call, to_epoch, self.statistics.is_awaited(call)) for call in calls],
            line=str(main_thread_site()),
            written=time.monotonic() + to_epoch,
        )

    def dump_on_failure(self) -> None:
        if folder := failure_folder():
            try:
                self.dump(folder)
            except OSError as error:  # it must not hide the failure itself
                reraise_if_from_handler(error)
                print(f"rankgroup: cannot write a trace to RANKGROUP_TRACE_DIR: {error}", file=sys.stderr)


def failure_folder() -> Path | None:
    folder = os.environ.get("RANKGROUP_TRACE_DIR", "").strip()
    return Path(folder).expanduser() if folder else None


def _as_call(entry: Entry) -> Call:
    if isinstance(entry, Call):
        return entry
    template, site, number, began, met, ended = entry
    times = {"called": began, "began": began, "awaited": began, "met": met, "ended": ended}
    return msgspec.structs.replace(template, site=site, number=number, state="completed", **times)


def _record(call: Call, to_epoch: float, is_awaited: bool) -> trace_files.Record:
    def when(moment: float) -> float | None:
        return moment + to_epoch if moment else None

    return trace_files.Record(
        group=call.sequence,
        making=call.generation,
        number=call.number if call.is_numbered or call.state != "completed" else 0,
        ranks=list(call.group.ranks),
        operation=call.name,
        arguments=dict(call.signature.arguments),
        leaves=[
            trace_files.Leaf(kind=kind, dtype=dtype, shape=list(shape)) for kind, dtype, shape in call.leaves.first
        ],
        leaf_count=call.leaves.count,
        file=call.site.file,
        line=call.site.line,
        state=call.state,
        called=call.called + to_epoch,
        began=when(call.began),
        awaited=when(call.awaited) if is_awaited else None,
        met=when(call.met),
        ended=when(call.ended),
    )
