"""From the ranks' answers to a verdict: whether any rank holds the others up, which, and where."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple

from .._communicator import wait_graph
from .._communicator.snapshot import Place
from .._errors import name_ranks
from .._membership.records import Activity
from .status_asking import Answers
from .status_times import Times

STOPPED, HOLDING_GIL, SILENT, UNKNOWN = "stopped", "holding the GIL", "not answering", "unknown"
FINISHED, FAILED = "finished", "failed"

_SECONDS_BLOCKED = 1.0  # waits that are this old overlap, although the ranks do not answer at the same instant
_SECONDS_STUCK = 3.0  # or twice as long as earlier waits, up to the next
_SECONDS_STUCK_FOR_SURE = 10.0
_SECONDS_OF_A_PAUSE = 4.0  # one shorter wait is no pattern
_LEAD = 0.25  # the share of the time by which the others must wait more than a straggler
_SECONDS_OF_LEAD = 0.5
_ALIKE = 0.1
_NEGLIGIBLE = 0.05


class Verdict(NamedTuple):
    kind: Literal["healthy", "straggler", "stuck", "deadlock"]
    ranks: Sequence[int]  # at fault
    place: Place | None
    reason: str
    advice: str = ""


class RankState(NamedTuple):
    rank: int
    host: str | None
    pid: int | None
    state: str
    place: Place | None  # of a rank that does not answer: its last call's, as a peer has made it
    seconds: float | None  # for which it has been in that state
    detail: str = ""


class Status:
    def __init__(self, answers: Answers, *, is_whole_job: bool = False, has_timed_out: bool = False) -> None:
        self.answers, self.snapshots = answers, answers.snapshots
        self._has_timed_out = has_timed_out
        self._reports = {rank: each.report for rank, each in self.snapshots.items()}
        self._missing: dict[tuple[str, int], list[int]] = {}
        self._silent = {rank: self._state_of_silent(rank) for rank in range(answers.size) if rank not in self.snapshots}
        self._waits = {rank: self._waits_of(rank) for rank in self.snapshots}
        self.times = Times(answers.snapshots, self._waits, is_whole_job=is_whole_job)
        seconds = f"{self.times.seconds:.{0 if self.times.seconds > 2 else 1}f} s"
        self.period = seconds if is_whole_job else f"the last {seconds}"
        self.ranks = [self._silent.get(rank) or self._state_of(rank) for rank in range(answers.size)]

    @cached_property
    def verdict(self) -> Verdict:
        return self._deadlock() or self._stuck() or self._straggler() or self._healthy()

    def shares_by_place(self, ranks: Collection[int], *, inner: bool = False) -> dict[Place, float]:
        shares: dict[Place, float] = defaultdict(float)
        for samples in (self.snapshots[rank].samples for rank in ranks):
            total = sum(sample.count for sample in samples)
            for sample in samples:
                shares[sample.inner if inner else sample.place] += sample.count / total / len(ranks)
        return dict(shares)

    def _state_of_silent(self, rank: int) -> RankState:
        host, pid, is_stopped = self.answers.processes.get(rank, (None, None, False))
        if not is_stopped and (departure := self.answers.departures.get(rank)):
            state = FAILED if departure["failure"] else FINISHED
            return RankState(rank, host, pid, state, None, None, departure["failure"] or "")
        state = STOPPED if is_stopped else HOLDING_GIL if pid else UNKNOWN if rank in self.answers.unreached else SILENT
        calls = [call for peer in self.snapshots.values() for call in peer.past_calls if rank in call.members]
        if not calls:
            return RankState(rank, host, pid, state, None, None)
        last = min(calls, key=lambda call: call.age)
        operation = {"send": "recv", "recv": "send"}.get(last.operation)
        text = f"a {operation} for the {last.operation}" if operation else last.operation
        return RankState(rank, host, pid, state, last.place, last.age, f"last call: {text} at {last.place}")

    def _state_of(self, rank: int) -> RankState:
        snapshot = self.snapshots[rank]
        state, seconds = "computing", min((call.age for call in snapshot.past_calls), default=self.times.seconds)
        if (departure := self.answers.departures.get(rank)) and departure["failure"]:
            state = FAILED
        elif snapshot.has_finished:
            state = FINISHED
        elif waits := self._waits[rank]:
            state, seconds = "transferring" if waits[0]["has_met"] else "waiting", waits[0]["waited"]
        return RankState(rank, snapshot.host, snapshot.pid, state, snapshot.place, seconds)

    def _waits_of(self, rank: int) -> list[Activity]:
        """The calls that its program is blocked in, the oldest first."""
        report = self._reports[rank]
        # A silent member may well have made the calls that this rank has got past.
        earlier, latest = report["observed"][:-1], report["observed"][-1:]
        calls = [call for call in earlier if self.snapshots.keys() & self._missing_from(call)]
        calls += [*report["calls"], *filter(self._missing_from, latest)]
        return sorted((call for call in calls if call["waited"] > 0), key=lambda call: -call["waited"])

    def _missing_from(self, call: Activity) -> list[int]:
        """A rank that has left, or that cannot be asked, is not known to be missing."""
        if (key := (call["sequence"], call["number"])) not in self._missing:
            excused = {rank for rank, each in self._silent.items() if each.state in (FINISHED, UNKNOWN)}
            self._missing[key] = [rank for rank in wait_graph.missing_from(call, self._reports) if rank not in excused]
        return self._missing[key]

    @cached_property
    def _graph(self) -> dict[int, dict[int, Activity]]:
        """For each rank that is blocked, the call in which it waits for each peer."""
        least = 0.0 if self._has_timed_out else _SECONDS_BLOCKED
        blocked = {rank: [call for call in waits if call["waited"] >= least] for rank, waits in self._waits.items()}
        return {
            rank: {peer: call for call in reversed(calls) for peer in self._missing_from(call) if peer != rank}
            for rank, calls in blocked.items()
            if calls
        }

    def _deadlock(self) -> Verdict | None:
        graph = self._graph
        for rank in sorted({peer for peers in graph.values() for peer in peers} & graph.keys()):
            if cycle := wait_graph.cycle_through(rank, graph):
                steps = [
                    f"\n  rank {waiter} waits for rank {peer} in {call['title']}, at {call['site']}"
                    for waiter, peer in zip(cycle, [*cycle[1:], rank], strict=True)
                    for call in [graph[waiter][peer]]
                ]
                reason = f"{name_ranks(sorted(cycle))} wait for each other.{''.join(steps)}"
                advice = "End the job, and have these ranks make those calls in the same order."
                return Verdict("deadlock", sorted(cycle), self.ranks[rank].place, reason, advice)
        return None

    def _stuck(self) -> Verdict | None:
        graph = self._graph
        # A rank that waits itself only passes the wait on.
        awaited = {rank: self._ends_of_waits(rank) for rank in graph}
        waiters = [rank for rank in graph if self._is_overdue(rank) or awaited[rank] & self._silent.keys()]
        stopped = {rank for rank, each in self._silent.items() if each.state == STOPPED}
        at_fault = sorted(stopped.union(*(awaited[rank] for rank in waiters)))
        if not self.snapshots:
            at_fault = [each.rank for each in self.ranks if each.pid]
        if not (waiters or at_fault):
            return None
        reason = self._describe(at_fault)
        if waiters:
            seconds = max(self.ranks[rank].seconds or 0 for rank in waiters)
            lead = f"{name_ranks(sorted(waiters))} {'has' if len(waiters) == 1 else 'have'} waited {seconds:.0f} s"
            if not at_fault:
                call = self._waits[waiters[0]][0]
                cause = "No member that can be asked is missing, so check the network and the other hosts."
                return Verdict("stuck", [], None, f"{lead} in {call['title']}, at {call['site']}.", cause)
            reason = f"{lead} for {name_ranks(at_fault)}: {reason}"
        first = self.ranks[at_fault[0]]
        advice = {
            STOPPED: f"Let it go on with `kill -CONT {first.pid}` on {first.host}, or detach its debugger.",
            HOLDING_GIL: f"Look at its native stack, as with `py-spy dump --native --pid {first.pid}` on {first.host}.",
            SILENT: "Run `rankgroup status` on its host.",
        }.get(first.state, "See what it is doing there with `rankgroup status --stacks`.")
        return Verdict("stuck", at_fault, first.place, f"{reason}.", advice)

    def _ends_of_waits(self, rank: int) -> set[int]:
        reached = {*self._graph[rank]}
        fresh = reached & self._graph.keys()
        while fresh:
            fresh = {peer for each in fresh for peer in self._graph.get(each, ())} - reached
            reached |= fresh
        return reached - self._graph.keys()

    def _is_overdue(self, rank: int) -> bool:
        usual = self.times.ranks[rank].longest_ended * self.times.seconds_per_tick
        patience = min(max(_SECONDS_STUCK, 2 * usual), _SECONDS_STUCK_FOR_SURE)
        return self._has_timed_out or self._waits[rank][0]["waited"] >= patience

    def _describe(self, ranks: Iterable[int]) -> str:
        alike: dict[str, list[int]] = {}
        for each in (self.ranks[rank] for rank in ranks):
            if each.rank in self._silent:
                text = f"{each.state} ({each.detail})" if each.detail else each.state
            else:
                text = FINISHED if each.state == FINISHED else f"at {with_source(each.place)}"
            alike.setdefault(text, []).append(each.rank)
        return "; ".join(
            f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} {text}" for text, ranks in alike.items()
        )

    def _straggler(self) -> Verdict | None:
        found = [each for ranks in self._coupled_ranks() if (each := self._slowest_of(ranks))]
        if not found:
            return None
        slow, others = (sorted(rank for each in found for rank in each[side]) for side in (0, 1))
        share = fmean(self.times.ranks[rank].waiting for rank in others)
        who = "the others" if len(slow) + len(others) == self.answers.size else name_ranks(others)
        reason = f"{who} spent {share:.0%} of {self.period} waiting for {name_ranks(slow)}"
        place, inner = self._excess(slow, others, inner=False), None
        if place is None and (inner := self._excess(slow, others, inner=True)):  # all are in one call of a library
            place = next(each.place for rank in slow for each in self.snapshots[rank].samples if each.inner == inner)
        if place is None:
            advice = "While the job runs, `rankgroup status --watch` finds the line at which it spends that time."
            return Verdict("straggler", slow, None, f"{reason}.", advice)
        reason += f", which spend{'s' * (len(slow) == 1)} that time at {with_source(place)}"
        reason += f", inside {with_source(inner)}." if inner else "."
        advice = "Speed that line up, or spread its work evenly. If it does the same work everywhere, check the host."
        return Verdict("straggler", slow, place, reason, advice)

    def _excess(self, slow: list[int], others: list[int], *, inner: bool) -> Place | None:
        """Where the slow ranks are, and the others are not. Hosts may keep the program in different folders."""
        usual = {str(place): share for place, share in self.shares_by_place(others, inner=inner).items()}
        excess = {at: share - usual.get(str(at), 0.0) for at, share in self.shares_by_place(slow, inner=inner).items()}
        return max((at for at in excess if excess[at] >= _NEGLIGIBLE), key=excess.__getitem__, default=None)

    def _coupled_ranks(self) -> list[set[int]]:
        """The sets of ranks that hold each other up, also through chains of groups and messages."""
        least = _NEGLIGIBLE * self.times.seconds / self.times.seconds_per_tick
        coupled: list[set[int]] = []
        for name in {name for each in self.times.ranks.values() for name, n in each.waiting_in.items() if n >= least}:
            members = {*self.times.members[name]}
            joined = members.union(*(each for each in coupled if each & members))
            coupled = [*(each for each in coupled if not each & members), joined]
        return [ranks & self.snapshots.keys() for ranks in coupled]

    def _slowest_of(self, ranks: set[int]) -> tuple[set[int], set[int]] | None:
        """The stragglers and the rest. Where ranks take turns at being late, all wait alike, and there are none."""
        times = self.times
        computing = {rank: times.ranks[rank].computing for rank in ranks}
        most = max(computing.values())
        slow = {rank for rank in ranks if computing[rank] >= most - _ALIKE}
        least = min(times.ranks[rank].waiting for rank in slow) + max(_LEAD, _SECONDS_OF_LEAD / times.seconds)

        def usual_waiting(rank: int) -> float:
            pause = times.ranks[rank].longest * times.seconds_per_tick
            return times.ranks[rank].waiting - (pause / times.seconds if pause < _SECONDS_OF_A_PAUSE else 0)

        held_up = [rank for rank in ranks - slow if usual_waiting(rank) >= least]
        if len(held_up) < len(slow):  # then those few have less to do
            return None
        # On a busy host, a rank is late because it gets no core, and which one that is changes by itself.
        work = max(computing[rank] * (1 - self.snapshots[rank].starved) for rank in slow)
        return (slow, ranks - slow) if work >= (1 + _LEAD) * fmean(computing[rank] for rank in held_up) else None

    def _healthy(self) -> Verdict:
        waiting = fmean(each.waiting for each in self.times.ranks.values()) if self.snapshots else 0.0
        reason = f"no rank holds the others up. They spent {waiting:.0%} of {self.period} waiting for each other."
        if not any(total.calls for each in self.snapshots.values() for total in each.history.totals):
            reason = f"no rank holds the others up, and no call has ended in {self.period}."
        if failed := [each.rank for each in self.ranks if each.state == FAILED]:
            reason += f" But {name_ranks(failed)} failed."
        return Verdict("healthy", [], None, reason)


def with_source(place: Place | None) -> str:
    return f"{place} ({place.source[:80]})" if place and place.source else str(place)
