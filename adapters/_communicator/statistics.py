"""Where this rank's time has gone, in bounded memory. The recorder's ring may cover only milliseconds.

Calls are counted in batches, by the thread that makes them, so that nothing runs while the program makes none.
"""

import copy
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import TypeVar

from .. import _thread_pool
from .._call_site import Site, waiting_thread
from .._locks import RLock
from .call import Call, Leaves, Signature
from .snapshot import TICK, WINDOW, History, Place, Progress, Span, Total
from .trace_files import STOCK

T = TypeVar("T")

Entry = Call | tuple[Call, Site, int, float, float, float]
"""The compiled code adds a template, and what the call has of its own: site, number, `began`, `met` and `ended`."""

_Key = tuple[str, Site]

_LARGEST_BATCH = 512
_MOST_SITES = 1000
_MOST_IDLE_SEQUENCES = 256
_ELSEWHERE: _Key = ("other calls", Site("elsewhere", 0))


class Statistics:
    def __init__(self) -> None:
        self.uncounted: list[Entry] = []
        self.batch = 1  # it grows, so that the first few batches tell which thread makes the calls
        self.awaited_later: deque[Call] = deque(maxlen=4 * _LARGEST_BATCH)  # async calls on a stock backend
        self._lock = RLock()
        self._to_epoch = time.time() - time.monotonic()
        self._first = self._thinned = self.tick(time.monotonic())
        self._stride = 2
        self._callers: deque[int] = deque(maxlen=9)
        self._unfinished: list[Call] = []
        self._members: dict[str, Sequence[int]] = {}
        self._spans: list[Span] = []
        self._progress: dict[str, Progress] = {}
        self._totals: dict[_Key, Total] = {}
        self._recent: dict[int, dict[_Key, Total]] = {}  # by the second in which the calls have ended

    def tick(self, moment: float) -> int:
        """The first at or after that monotonic time."""
        return math.ceil((moment + self._to_epoch) / TICK)

    def program_thread(self) -> int:
        """The ident of the thread that makes most calls. Some frameworks leave the main thread idle."""
        counts = Counter(self._callers.copy())
        return max([threading.main_thread().ident or 0, *counts], key=counts.__getitem__)

    def is_awaited(self, call: Call) -> bool:
        """By the program. A background thread may wait for a message for ever, and hold nothing up."""
        return bool(call.awaited) and call.awaited_by in (0, self.program_thread())

    def add_wait(self, sequence: str, members: Sequence[int], began: float, met: float) -> None:
        """For a wait that has just ended, and that no call shows. `met` is 0 if the members never did."""
        now = time.monotonic()
        with self._lock:
            self._add_span(sequence, members, began, max(met or now, began), now)

    def count_batch(self) -> None:
        self.batch = min(2 * self.batch, _LARGEST_BATCH)
        if (thread := waiting_thread()) and thread not in _thread_pool.idents:
            self._callers.append(thread)
        self._count()

    def history(self, *, is_whole_job: bool) -> History:
        with self._lock:
            self._count()
            now = time.monotonic()
            last = self.tick(now) - 1
            since = self._first if is_whole_job else last - WINDOW
            spans = [span for span in self._spans if span.ended > since]
            progress = {name: Progress(dict(each.made), dict(each.awaited)) for name, each in self._progress.items()}
            members = {name: [*self._members[name]] for name in {*progress, *(span.sequence for span in spans)}}
            totals = {key: copy.copy(total) for key, total in self._totals.items()}
            if not is_whole_job:
                totals = {key: Total(total.id, total.operation, total.place) for key, total in totals.items()}
                for second in range(int(now - WINDOW * TICK) + 1, int(now) + 1):
                    for key, part in self._recent.get(second, {}).items():
                        _add(totals[key], part.calls, min(part.seconds, second + 1 - now + WINDOW * TICK), part.nbytes)
            return History(self._first, last, self._stride, members, spans, progress, [*totals.values()])

    def _count(self) -> None:
        with self._lock:
            entries = self.uncounted[:]
            del self.uncounted[: len(entries)]
            unfinished, self._unfinished = self._unfinished, []
            programs = 0, self.program_thread()
            self._count_entries([*unfinished, *entries], programs)
            while self.awaited_later:
                if (call := self.awaited_later.popleft()).awaited_by in programs:
                    self._note_awaited(call)
            if (now := self.tick(time.monotonic())) > self._thinned + WINDOW // 4:
                self._thin(now)

    def _count_entries(self, entries: Sequence[Entry], programs: tuple[int, int]) -> None:
        """Every call passes through here, so one that is like its predecessor, in the same tick, takes a short cut."""
        alike: dict[tuple[str, Site, int, int], list[float]] = {}  # by operation, site, second and size: durations
        passed_on: dict[tuple[str, float, bool], Call] = {}  # the last of each sequence and tick, awaited or not
        latest: tuple[Signature | None, Leaves | None, Site | None] = None, None, None
        durations, next_tick = list[float](), 0.0
        for entry in entries:
            if isinstance(entry, tuple):
                call, site, _, began, met, ended = entry
                if ended >= next_tick:
                    self._add_span(call.sequence, call.group.id.members, began, met or ended, ended)
            elif entry.generation == STOCK:
                call, site, began, ended = entry, entry.site, entry.called, entry.called
                is_awaited = call.awaited == began and call.awaited_by in programs
                passed_on[call.sequence, (began + self._to_epoch) // TICK, is_awaited] = call
            elif entry.ended:
                call, site, began, ended = entry, entry.site, entry.began or entry.ended, entry.ended
                if call.awaited and call.awaited_by in programs:
                    since = max(began, call.awaited)
                    self._add_span(call.sequence, call.group.id.members, since, max(call.met or ended, since), ended)
            else:
                self._unfinished.append(entry)
                continue
            if ended >= next_tick or (call.signature, call.leaves, site) != latest:
                latest, next_tick = (call.signature, call.leaves, site), self.tick(ended) * TICK - self._to_epoch
                durations = alike.setdefault((call.name, site, int(ended), call.leaves.nbytes), [])
            durations.append(ended - began)
        for (_, _, is_awaited), call in passed_on.items():
            made, tick = self._progress_of(call).made, self.tick(call.called)
            made[tick] = max(made.get(tick, 0), call.number)
            if is_awaited:
                self._note_awaited(call)
        for (name, site, second, nbytes), durations in alike.items():
            key = self._key_of(name, site)
            whole, recent = self._totals[key], self._recent.setdefault(second, {})
            for total in whole, recent.setdefault(key, Total(whole.id, whole.operation, whole.place)):
                _add(total, len(durations), sum(durations), nbytes * len(durations))

    def _key_of(self, name: str, site: Site) -> _Key:
        key = (name, site)
        if key not in self._totals:
            name, site = key = key if len(self._totals) < _MOST_SITES else _ELSEWHERE
            self._totals.setdefault(key, Total(len(self._totals), name, Place(site.file, site.line)))
        return key

    def _add_span(self, sequence: str, members: Sequence[int], began: float, met: float, ended: float) -> None:
        if (first := self.tick(began)) < (end := self.tick(ended)):
            self._members[sequence] = members
            self._spans.append(Span(sequence, first, self.tick(met), end))

    def _progress_of(self, call: Call) -> Progress:
        if (progress := self._progress.get(call.sequence)) is None:
            self._members[call.sequence] = call.group.id.members
            progress = self._progress[call.sequence] = Progress()
        return progress

    def _note_awaited(self, call: Call) -> None:
        awaited, tick = self._progress_of(call).awaited, self.tick(call.awaited)
        if tick not in awaited or awaited[tick][0] < call.number:
            awaited[tick] = call.number, self._totals[self._key_of(call.signature.name, call.site)].id

    def _thin(self, now: int) -> None:
        """Keep the window whole, and about as many ticks of the time before it."""
        while (now - self._first) // self._stride > WINDOW // 2:
            self._stride *= 2
        self._thinned, stride, recent = now, self._stride, now - WINDOW

        def next_kept(tick: int) -> int:
            return tick if tick >= recent or tick % stride < 2 else min(tick - tick % stride + stride, recent)

        def thinned(values: dict[int, T]) -> dict[int, T]:
            return {next_kept(tick): values[tick] for tick in sorted(values)}

        self._spans = [span for span in self._spans if next_kept(span.began) < span.ended]
        latest = {name: max([*each.made, *each.awaited], default=0) for name, each in self._progress.copy().items()}
        idle = sorted((name for name, tick in latest.items() if tick < recent), key=latest.__getitem__)
        kept = {name: self._progress[name] for name in latest.keys() - idle[:-_MOST_IDLE_SEQUENCES]}
        self._progress = {name: Progress(thinned(each.made), thinned(each.awaited)) for name, each in kept.items()}
        self._members = {name: self._members[name] for name in {*kept, *(span.sequence for span in self._spans)}}
        self._recent = {second: each for second, each in self._recent.items() if self.tick(second + 1) > recent}


def _add(total: Total, calls: int, seconds: float, nbytes: int) -> None:
    total.calls += calls
    total.seconds += seconds
    total.nbytes += nbytes
