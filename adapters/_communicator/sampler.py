"""Where the program is, seen from another thread. It looks only while somebody is asking."""

import linecache
import sys
import threading
import time
import traceback
from collections import Counter, deque
from pathlib import Path

from .. import _thread_pool
from .._call_site import Site, current_frames, innermost_site, is_ours, site_of
from .._waiting import Deadline
from .snapshot import TICK, WINDOW, Place, Sample, Stack
from .statistics import Statistics

_SECONDS_BETWEEN_SAMPLES = 0.017  # no divisor of a round number, so that it keeps no step with the program
_MOST_SITES = 2000

_Sites = tuple[Site, Site]  # as in `Sample`


class Sampler:
    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._recent: deque[tuple[float, _Sites]] = deque(maxlen=WINDOW)
        self._all: Counter[_Sites] = Counter()
        self._start = threading.current_thread(), time.monotonic(), _seconds_without_a_core(threading.current_thread())

    def sample(self, seconds: float, stopping: threading.Event) -> float:
        """Returns the share of the time in which the program had no core: meanwhile, or in the whole job if larger."""
        thread, deadline = self._thread(), Deadline(seconds)
        starts = [(thread, time.monotonic(), _seconds_without_a_core(thread)), self._start]
        while not (deadline.expired or stopping.wait(_SECONDS_BETWEEN_SAMPLES)):
            site = self._sites()
            self._recent.append((time.monotonic(), site))
            if site in self._all or len(self._all) < _MOST_SITES:
                self._all[site] += 1
        now, starved = time.monotonic(), _seconds_without_a_core(thread)
        return max((starved - before) / max(now - since, 1.0) for each, since, before in starts if each is thread)

    def samples(self, *, is_whole_job: bool) -> list[Sample]:
        since = time.monotonic() - WINDOW * TICK
        recent = Counter(site for moment, site in self._recent.copy() if moment >= since)
        counts = dict(self._all) if is_whole_job else recent
        return [Sample(place_of(own), place_of(inner), count) for (own, inner), count in counts.items()]

    def place(self) -> Place:
        return place_of(self._sites()[0])

    def _thread(self) -> threading.Thread:
        ident = self._statistics.program_thread()
        return next((each for each in threading.enumerate() if each.ident == ident), threading.main_thread())

    def _sites(self) -> _Sites:
        thread = self._thread()
        frame = sys._getframe() if thread is threading.current_thread() else current_frames().get(thread.ident)
        try:
            return site_of(frame), innermost_site(frame)
        finally:
            del frame  # or it would be in a cycle with itself


def stacks() -> list[Stack]:
    """Of the program's threads, without our own frames, and without the variables' values."""
    frames, found = current_frames(), []
    for thread in threading.enumerate():
        if thread.ident in frames and thread.ident not in _thread_pool.idents:
            lines = [(frame.f_code, line or 0) for frame, line in traceback.walk_stack(frames[thread.ident])]
            shown = [(code, line) for code, line in reversed(lines) if not is_ours(code.co_filename)]
            places = [(code.co_name, place_of(Site(code.co_filename, line))) for code, line in shown]
            found.append(Stack(thread.name, tuple(places)))
    return found


def place_of(site: Site) -> Place:
    return Place(site.file, site.line, linecache.getline(site.file, site.line).strip())


def _seconds_without_a_core(thread: threading.Thread) -> float:
    try:
        return int(Path(f"/proc/thread-self/../{thread.native_id}/schedstat").read_text().split()[1]) / 1e9
    except OSError:  # not every kernel counts it
        return 0.0
