"""Whether a supervised job has finished, has failed, or goes on. Only the supervisor that holds the store decides."""

from __future__ import annotations

import signal
import sys
import time

from .._control import losses
from .._control.store import Store, peek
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
        self._reported_silent: set[int] = set()

    def judge(self, store: Store) -> int | None:
        """Tell the job of the ranks that have ended. Returns the job's exit status, once that is known."""
        prefix = peek(store, PREFIX_KEY)
        job = under(prefix, store) if prefix else None
        for entry in (peek(store, _EXITS) or "").split()[len(self._statuses) :]:
            rank, status = map(int, entry.split(":"))
            self._statuses[rank] = status
            if job:
                losses.post_exit(job, rank, _explain(status) if status else None)
            if status:
                say(f"rank {rank} is lost: it {_explain(status)}")
        failures = [status if status > 0 else 128 - status for status in self._statuses.values() if status]
        silent = self._find_silent(job) if job else []
        left = self._size - len(failures) - len(silent)
        if failures and job is None:
            say("the job has failed, since that rank was lost before all had started")
            return failures[0]
        if left < self._least:
            say(f"the job has failed, with {left} of {self._size} ranks left and --min-ranks {self._least}")
            return failures[0] if failures else 1
        if len(self._statuses) + len(silent) < self._size:
            return None
        if left < self._size:
            say(f"the job has finished on {left} of {self._size} ranks")
        return 0

    def _find_silent(self, job: Store) -> list[int]:
        """The ranks that the others have gone on without, and that still give no sign of life."""
        now, running = time.monotonic(), (rank for rank in range(self._size) if rank not in self._statuses)
        marked = [rank for rank in running if losses.is_silent(job, rank)] if job.check([losses.ANY]) else []
        self._silent_since = {rank: self._silent_since.get(rank, now) for rank in marked}
        silent = [rank for rank, since in self._silent_since.items() if now - since > _SECONDS_OF_SILENCE]
        for rank in {*silent} - self._reported_silent:
            say(f"rank {rank} is lost: it does not answer")
        self._reported_silent.update(silent)
        return silent


def say(message: str) -> None:
    sys.stderr.write(f"rankgroup run: {message}\n")


def _explain(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
