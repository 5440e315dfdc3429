"""The exit status of a job under `rankgroup run`, from what its supervisors and ranks have written to the store."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .. import _exit_status
from .._membership import records
from .._membership.store import Store, peek, take_all
from .._waiting import Deadline
from .run_notes import say
from .supervisor import explain_status

if TYPE_CHECKING:
    from .run_leader import Leader

EXITS, POLLS = "supervisor/exits", "supervisor/polls"

_SECONDS_OF_SILENCE = 2.0  # a rank that was only busy when it was left out answers within this time
SECONDS_OF_ABSENCE = 30.0  # after which another supervisor counts as cut off
_SECONDS_FOR_THE_CAUSE = 3.0  # for the rank that failed first to exit by itself


class Heartbeats:
    """Every supervisor but the one that holds the store counts its polls there."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[str | None, float]] = {}  # by first rank: the count, and when it last changed

    def silence(self, store: Store, first_rank: int) -> float:
        """For how many seconds that supervisor has not been heard from."""
        if first_rank == 0 or (count := peek(store, f"{POLLS}/{first_rank}")) is None:
            return 0.0
        if first_rank not in self._seen or self._seen[first_rank][0] != count:
            self._seen[first_rank] = (count, time.monotonic())
        return time.monotonic() - self._seen[first_rank][1]


class Judge:
    """Decides whether the job has finished, has failed, or goes on. Only the supervisor that holds the store has one.

    The status is 0 only if each rank has exited with 0, or was lost and a `recover` has then left it out.
    """

    def __init__(
        self,
        first_ranks: Sequence[int],
        min_ranks: int | None,
        under: Callable[[str, Store], Store],
        leader: "Leader",
        heartbeats: Heartbeats,
    ) -> None:
        """Without `min_ranks`, the first failure ends the job. `under` gives the part of a store that has a prefix.

        Once the program has called an elastic function, the `leader` decides.
        """
        self.leader, self._heartbeats = leader, heartbeats
        self._first_ranks, self._size = first_ranks, len(first_ranks)
        self._min_ranks = min_ranks
        self._under = under
        self._statuses: dict[int, int] = {}  # by rank, in the order in which they ended
        self._lost: dict[int, str] = {}  # by rank, why
        self._silent_since: dict[int, float] = {}
        self._patience: Deadline | None = None
        self._outcome: int | None = None
        self.has_lost_a_supervisor = False

    def judge(self, store: Store, *, is_signalled: bool) -> int | None:
        """Tell the ranks of those that have ended. Returns the job's exit status, once that is known."""
        # A program may call `init` several times, and its ranks need not all be in the latest of those jobs.
        jobs = [self._under(prefix, store) for prefix in (peek(store, records.JOBS) or "").split()]
        exits = [[*map(int, entry.split(":"))] for entry in take_all(store, EXITS)]
        self.leader.read_messages(store)  # after the exits, each of which comes after the news of its replacement
        for rank, status in exits:
            self.leader.note_exit(rank, status)
            if rank < self._size:
                self._statuses[rank] = status
                for job in jobs:
                    records.post_exit(job, rank, explain_status(status) if status else None)
        if self._outcome is None and self.leader.has_started:
            self._outcome = self.leader.judge(store, is_signalled=is_signalled)
        elif self._outcome is None:
            if self._min_ranks is None:
                self._outcome = self._judge_all(store, jobs, is_signalled)
            else:
                self._outcome = self._judge_survivors(store, jobs, self._min_ranks)
        return self._outcome

    def _failed(self) -> dict[int, int]:
        return {rank: status for rank, status in self._statuses.items() if status}

    def _judge_all(self, store: Store, jobs: list[Store], is_signalled: bool) -> int | None:
        if not (failed := self._failed()):
            running = {
                self._first_ranks[rank]: rank for rank in reversed(range(self._size)) if rank not in self._statuses
            }
            if cut_off := [rank for rank in running.values() if self._is_cut_off(store, rank)]:
                say(f"the job has failed, since the supervisor of rank {min(cut_off)} no longer answers")
                return 1
            return 0 if len(self._statuses) == self._size else None
        # The ranks that a failure makes raise may exit sooner than the one that has caused it.
        cause = records.first_to_fail(jobs[-1]) if jobs else None
        self._patience = self._patience or Deadline(_SECONDS_FOR_THE_CAUSE)
        first = next(iter(failed))
        if failed[first] > 0 and cause is not None and cause < self._size:
            if cause not in self._statuses and not self._patience.expired:
                return None
            first = cause if cause in failed else first
        if not is_signalled:
            say(f"the job has failed, since rank {first} {explain_status(failed[first])}")
        return _exit_status.as_in_a_shell(failed[first])

    def _judge_survivors(self, store: Store, jobs: list[Store], min_ranks: int) -> int | None:
        failed = self._failed()
        lost = self._left_behind(store, jobs[-1]) if jobs else {}
        lost |= {rank: explain_status(status) for rank, status in failed.items()}
        for rank in sorted(lost.keys() - self._lost.keys()):
            say(f"rank {rank} is lost: it {lost[rank]}")
        self._lost |= lost

        left = self._size - len(lost)
        if lost and store.check([records.STARTING]):
            say("the job has failed, since that rank was lost before all had started")
        elif left < min_ranks:
            say(f"the job has failed, with {left} of {self._size} ranks left and --min-ranks {min_ranks}")
        elif len(self._statuses.keys() | lost) < self._size:
            return None
        elif unnoticed := [rank for rank in lost if not (jobs and records.is_dropped(jobs[-1], rank))]:
            say(f"the job has failed, since no rank called recover after rank {unnoticed[0]} was lost")
            return _exit_status.as_in_a_shell(failed.get(unnoticed[0], 1))
        else:
            if lost:
                say(f"the job has finished on {left} of {self._size} ranks")
            return 0
        return _exit_status.as_in_a_shell(next(iter(failed.values()), 1))

    def _left_behind(self, store: Store, job: Store) -> dict[int, str]:
        """The ranks that are lost without being known to have ended, and why. One that is only silent may be saving."""
        now = time.monotonic()
        ranks = range(self._size if job.check([records.ANY_LOST]) else 0)
        silent = [rank for rank in ranks if rank not in self._statuses and records.is_silent(job, rank)]
        self._silent_since = {rank: self._silent_since.get(rank, now) for rank in silent}
        lost = {}
        for rank, since in self._silent_since.items():
            if now - since > _SECONDS_OF_SILENCE and records.is_dropped(job, rank):
                lost[rank] = "does not answer"
            elif self._is_cut_off(store, rank):
                lost[rank] = "is cut off, and so is its supervisor"
        return lost | {rank: "did not call recover in time" for rank in ranks if records.is_excluded(job, rank)}

    def _is_cut_off(self, store: Store, rank: int) -> bool:
        is_cut_off = self._heartbeats.silence(store, self._first_ranks[rank]) > SECONDS_OF_ABSENCE
        self.has_lost_a_supervisor |= is_cut_off
        return is_cut_off
