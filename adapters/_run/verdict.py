"""Whether a supervised job has finished, has failed, or goes on. Only the supervisor that holds the store decides."""

from __future__ import annotations

import signal
import sys
import time

from .._control import losses
from .._control.store import Store, peek
from .._environment import exit_status
from .._runtime.outside_store import PREFIX_KEY
from ..torch.store import under

_EXITS = "supervisor/exits"

# A rank that was only busy answers within this time, and so does not count as lost.
_SECONDS_OF_SILENCE = 2.0


def report_exit(store: Store, rank: int, status: int) -> None:
    store.append(_EXITS, f" {rank}:{status}")


class Judge:
    def __init__(self, size: int, least: int) -> None:
        self._size, self._least = size, least
        self._statuses: dict[int, int] = {}  # by rank, in the order in which they ended
        self._silent_since: dict[int, float] = {}
        self._reported: set[int] = set()

    def judge(self, store: Store) -> int | None:
        """Tell the job of the ranks that have ended. Returns the job's exit status, once that is known."""
        prefix = peek(store, PREFIX_KEY)
        job = under(prefix, store) if prefix else None
        for entry in (peek(store, _EXITS) or "").split()[len(self._statuses) :]:
            rank, status = map(int, entry.split(":"))
            self._statuses[rank] = status
            if job:
                losses.post_exit(job, rank, _explain(status) if status else None)
        failed = {rank: status for rank, status in self._statuses.items() if status}
        lost = (self._left_behind(job) if job else {}) | {rank: _explain(status) for rank, status in failed.items()}
        for rank in sorted(lost.keys() - self._reported):
            say(f"rank {rank} is lost: it {lost[rank]}")
        self._reported.update(lost)

        left = self._size - len(lost)
        if lost and job is None:
            say("the job has failed, since that rank was lost before all had started")
        elif left < self._least:
            say(f"the job has failed, with {left} of {self._size} ranks left and --min-ranks {self._least}")
        elif len(self._statuses.keys() | lost) < self._size:
            return None
        else:
            if lost:
                say(f"the job has finished on {left} of {self._size} ranks")
            return 0
        return exit_status.as_in_a_shell(next(iter(failed.values()), 1))

    def _left_behind(self, job: Store) -> dict[int, str]:
        """The ranks that the others have gone on without, and why."""
        now, ranks = time.monotonic(), range(self._size if job.check([losses.ANY]) else 0)
        marked = [rank for rank in ranks if rank not in self._statuses and losses.is_silent(job, rank)]
        self._silent_since = {rank: self._silent_since.get(rank, now) for rank in marked}
        silent = [rank for rank, since in self._silent_since.items() if now - since > _SECONDS_OF_SILENCE]
        excluded = [rank for rank in ranks if losses.is_excluded(job, rank)]
        return dict.fromkeys(silent, "does not answer") | dict.fromkeys(excluded, "did not call recover in time")


def say(message: str) -> None:
    sys.stderr.write(f"rankgroup run: {message}\n")


def _explain(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
