"""How each rank has spent some time: computing, waiting for its peers, or transferring.

The ranks' histories are compared at the same ticks. Shares are of those ticks, from 0 to 1.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from .._communicator.snapshot import TICK, WINDOW, Snapshot, Span
from .._membership.records import Activity

Array: TypeAlias = npt.NDArray[Any]


class RankTimes:
    def __init__(self, count: int) -> None:
        self.is_waiting = np.zeros(count, bool)
        self.is_in_call = np.zeros(count, bool)
        self.waiting_in: Counter[str] = Counter()  # ticks, by sequence
        self.longest = 0  # ticks, of one wait
        self.longest_ended = 0
        self.unseen_waits: Counter[int] = Counter()  # ticks on a stock backend, by `Total.id`

    @property
    def waiting(self) -> float:
        return float(self.is_waiting.mean())

    @property
    def transferring(self) -> float:
        return float((self.is_in_call & ~self.is_waiting).mean())

    @property
    def computing(self) -> float:
        return 1 - float(self.is_in_call.mean())


class Times:
    def __init__(
        self, snapshots: Mapping[int, Snapshot], waits: Mapping[int, Sequence[Activity]], *, is_whole_job: bool
    ) -> None:
        """`waits` has the calls that each rank is blocked in now."""
        self._snapshots = snapshots
        histories = [(each.history, each.skew) for each in snapshots.values()]
        last = min((history.last - skew for history, skew in histories), default=0)
        first = min(max((history.first - skew for history, skew in histories), default=0), last)
        stride = max((history.stride for history, _ in histories), default=1)
        if not is_whole_job or last - first < WINDOW:
            first, stride = max(first, last - WINDOW), 1
        self._ticks = np.arange(first + -first % stride, max(last, first + 1), stride)
        self.seconds_per_tick = stride * TICK
        self.seconds = len(self._ticks) * self.seconds_per_tick
        self.members: dict[str, Sequence[int]] = {}
        self.ranks = {rank: RankTimes(len(self._ticks)) for rank in snapshots}
        self._least_made: dict[str, Array] = {}
        for rank, snapshot in snapshots.items():
            self.members |= snapshot.history.members
            self._add_unseen_waits(snapshot, self.ranks[rank])
            self._add_spans(snapshot, waits[rank], self.ranks[rank])

    def _add_spans(self, snapshot: Snapshot, waits: Sequence[Activity], times: RankTimes) -> None:
        spans, end = [*snapshot.history.spans], snapshot.history.last + 1
        for call in waits:
            began = end - round(call["waited"] / TICK)
            spans.append(Span(call["sequence"], began, began if call["has_met"] else end, end))
            self.members[call["sequence"]] = call["members"]
        if not spans:
            return
        bounds = np.array([(span.began, span.met, span.ended) for span in spans]) - snapshot.skew
        began, met, ended = np.searchsorted(self._ticks, bounds).T
        times.is_waiting |= self._covered(began, met)
        times.is_in_call |= self._covered(began, ended)
        lengths = (met - began).tolist()
        for span, length in zip(spans, lengths, strict=True):
            times.waiting_in[span.sequence] += length
        times.longest = max(times.longest, *lengths)
        times.longest_ended = max([times.longest_ended, *lengths[: len(snapshot.history.spans)]])

    def _covered(self, starts: Array, ends: Array) -> Array:
        count = len(self._ticks) + 1
        return np.cumsum(np.bincount(starts, minlength=count) - np.bincount(ends, minlength=count))[:-1] > 0

    def _add_unseen_waits(self, snapshot: Snapshot, times: RankTimes) -> None:
        """A rank waits on a stock backend while a member lacks a call that it has awaited, and it makes no more.

        That must hold at two ticks in a row, so a small lead, or a clock that is a little off, is no wait.
        """
        progress, ticks = snapshot.history.progress, self._ticks + snapshot.skew
        if not progress:
            return
        made = sum(_at(each.made, ticks) for each in progress.values())
        is_quiet = made == sum(_at(each.made, ticks + 1) for each in progress.values())
        for sequence, each in progress.items():
            awaited = _at({tick: number for tick, (number, _) in each.awaited.items()}, ticks)
            waits = is_quiet & (self._made_by_all(sequence) < awaited) & ~times.is_waiting
            if waits.any():
                times.is_waiting |= waits
                times.is_in_call |= waits
                times.waiting_in[sequence] += int(waits.sum())
                numbers, lengths = np.unique(awaited[waits], return_counts=True)
                ids = dict(each.awaited.values())
                for number, length in zip(numbers.tolist(), lengths.tolist(), strict=True):
                    times.unseen_waits[ids[number]] += length
                times.longest = max(times.longest, int(lengths.max()))
                times.longest_ended = max(times.longest_ended, int(lengths[: -1 if waits[-1] else None].max(initial=0)))

    def _made_by_all(self, sequence: str) -> Array:
        """At the tick after each. A member that does not say is not waited for, as far as anybody knows."""
        if sequence not in self._least_made:
            least = np.full(len(self._ticks), np.iinfo(np.int64).max)
            members = [*filter(None, map(self._snapshots.get, self.members[sequence]))]
            is_counted = any(sequence in member.report["begun"] for member in members)
            for member in members:
                progress, begun = member.history.progress.get(sequence), member.report["begun"].get(sequence, 0)
                if progress and begun < 1 << 62:  # see `Observer.accept_any_number`
                    least = np.minimum(least, _at(progress.made, self._ticks + member.skew + 1))
                elif is_counted:
                    least = np.minimum(least, begun)
            self._least_made[sequence] = least
        return self._least_made[sequence]


def _at(counts: Mapping[int, int], ticks: Array) -> Array:
    """The value at each tick of a count that only grows, given its changes."""
    changes = sorted(counts)
    values = np.maximum.accumulate([0, *map(counts.__getitem__, changes)])
    return values[np.searchsorted(changes, ticks, side="right")]
