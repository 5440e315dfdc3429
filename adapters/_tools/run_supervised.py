"""`rankgroup run -n` and `--min-ranks`: running the ranks as children of this process, which holds the job's store.

With `-n`, one supervisor has all ranks. Another launcher ends the whole job when one of its processes fails, so there
`--min-ranks` makes each of those a supervisor with one rank. Rank 0's then holds the store, and decides the outcome.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from .. import _exit_status, _network, _process, _thread_pool
from .._membership import records
from .._membership.launcher import SUPERVISOR, Launch, is_torchrun_worker
from .._membership.store import Store, StoreClient, peek
from .._waiting import Deadline
from . import run_variables
from .supervisor import Supervisor

_EXITS, _OUTCOME, _FINISHED = "supervisor/exits", "supervisor/outcome", "supervisor/finished"

_SECONDS_BETWEEN_POLLS = 0.05
_SECONDS_TO_READ_OUTCOME = 2.0
_SECONDS_FOR_A_SLOW_STORE = 10.0
_SECONDS_OF_SILENCE = 2.0  # a rank that was only busy when it was left out answers within this time
_SECONDS_OF_ABSENCE = 30.0  # after which another supervisor counts as cut off
_SECONDS_FOR_THE_CAUSE = 3.0  # for the rank that failed first to exit by itself


class Options(NamedTuple):
    command: Sequence[str]  # of each rank
    min_ranks: int | None
    grace: float
    timeout: float


def run_on_this_host(size: int, options: Options) -> int:
    """Returns the exit status."""
    listener = _network.listen(_network.LOOPBACK)
    return _run(run_variables.for_one_host(size, listener.getsockname()[1]), size, listener, options)


def run_inside(launch: Launch, options: Options) -> int:
    """Supervise the one rank that the launcher meant this process to be. Returns the exit status."""
    own, listener = run_variables.agree(launch, options.timeout)
    rank, size = int(own["RANK"]), int(own["WORLD_SIZE"])
    if options.min_ranks and options.min_ranks > size:  # only now known, if the launcher hides the size
        _say(f"--min-ranks is {options.min_ranks}, but the job has only {size} ranks")
        return 2
    if is_torchrun_worker():  # its own variables stay, except for the store's address
        own = {name: value for name, value in own.items() if name.startswith(("MASTER_", "HOROVOD_"))}
    return _run({rank: own}, size, listener, options)


def _run(by_rank: Mapping[int, Mapping[str, str]], size: int, listener: socket.socket | None, options: Options) -> int:
    if listener and (shortage := _process.reserve_descriptors(32 + 8 * size, f"a job of {size} ranks")):
        _say(f"the supervisor {shortage}")
        return 2
    first = by_rank[min(by_rank)]
    host, port = first["MASTER_ADDR"], int(first["MASTER_PORT"])
    run_id = {**os.environ, **first}["TORCHELASTIC_RUN_ID"]
    shared = {"TORCHELASTIC_USE_AGENT_STORE": "True", SUPERVISOR: f"{host} {port} {run_id}"}
    supervisor = Supervisor(options.grace)
    supervisor.forward_signals()
    try:
        for rank, own in by_rank.items():
            supervisor.start(rank, options.command, {**os.environ, **own, **shared})
        from ..torch import store  # only now, so that the ranks import torch at the same time

        connection: store.Client = store.serve(listener) if listener else store.connect(host, port, options.timeout)
        client = StoreClient(lambda: connection, "outside")
        judge = _Judge(size, options.min_ranks, store.under) if listener else None
        status = _watch(supervisor, client, judge, min(by_rank))
        if len(by_rank) < size:
            # The other supervisors need the store to read the outcome. And after a failing exit, the launcher would cut
            # their grace short.
            seconds = supervisor.grace_period.remaining if status and supervisor.grace_period else 0.0
            client.barrier(_FINISHED, size, seconds + _SECONDS_TO_READ_OUTCOME)
        client.stop()
        _thread_pool.stop()
        return status
    finally:
        supervisor.kill()


def _watch(supervisor: Supervisor, client: StoreClient, judge: _Judge | None, first_rank: int) -> int:
    """Report this supervisor's ranks to the store, until they have ended and the job's outcome is there."""

    def report_exit(rank: int, status: int, store: Store) -> None:
        store.append(_EXITS, f" {rank}:{status}")

    def read_outcome(store: Store) -> str | None:
        if judge is None:
            store.add(f"supervisor/polls/{first_rank}", 1)
        elif (status := judge.judge(store, is_signalled=bool(supervisor.ending_signal))) is not None:
            store.compare_set(_OUTCOME, "", str(status))
        return peek(store, _OUTCOME)

    outcome = None
    patience = Deadline()
    while True:
        for rank, status in supervisor.poll().items():
            if status == -signal.SIGKILL and supervisor.is_overdue:
                _say(f"rank {rank} has been killed, since it did not end within the time of --grace")
                status = -(supervisor.ending_signal or signal.SIGKILL)
            client.attempt(partial(report_exit, rank, status))
        if not client.is_stalled:
            outcome = client.attempt(read_outcome) or outcome
        if outcome:
            supervisor.terminate()
        if supervisor.running or not (client.is_stalled or client.lost):
            patience = Deadline(_SECONDS_FOR_A_SLOW_STORE)

        if not supervisor.running:
            if outcome:
                return int(outcome)
            if supervisor.ending_signal and supervisor.is_overdue:
                return _exit_status.as_in_a_shell(-supervisor.ending_signal)
            if patience.expired or client.lost:
                # Any other status would make the launcher end the ranks that still have the store.
                _say(f"the store on rank 0's host cannot be reached, so rank {first_rank} has left the job")
                return 1 if judge else 0
        time.sleep(_SECONDS_BETWEEN_POLLS)


def _say(message: str) -> None:
    sys.stderr.write(f"rankgroup run: {message}\n")


class _Judge:
    """Decides whether the job has finished, has failed, or goes on. Only the supervisor that holds the store has one.

    The status is 0 only if each rank has exited with 0, or was lost and a `recover` has then left it out.
    """

    def __init__(self, size: int, min_ranks: int | None, under: Callable[[str, Store], Store]) -> None:
        """Without `min_ranks`, the first failure ends the job. `under` gives the part of a store that has a prefix."""
        self._size = size
        self._min_ranks = min_ranks
        self._under = under
        self._statuses: dict[int, int] = {}  # by rank, in the order in which they ended
        self._lost: dict[int, str] = {}  # by rank, why
        self._silent_since: dict[int, float] = {}
        self._polls: dict[int, tuple[str, float]] = {}  # each other supervisor's count, and when it last changed
        self._patience: Deadline | None = None
        self._outcome: int | None = None

    def judge(self, store: Store, *, is_signalled: bool) -> int | None:
        """Tell the ranks of those that have ended. Returns the job's exit status, once that is known."""
        # A program may call `init` several times, and its ranks need not all be in the latest of those jobs.
        jobs = [self._under(prefix, store) for prefix in (peek(store, records.JOBS) or "").split()]
        for entry in (peek(store, _EXITS) or "").split()[len(self._statuses) :]:
            rank, status = map(int, entry.split(":"))
            self._statuses[rank] = status
            for job in jobs:
                records.post_exit(job, rank, _explain(status) if status else None)
        if self._outcome is None:
            if self._min_ranks is None:
                self._outcome = self._judge_all(jobs, is_signalled)
            else:
                self._outcome = self._judge_survivors(store, jobs, self._min_ranks)
        return self._outcome

    def _failed(self) -> dict[int, int]:
        return {rank: status for rank, status in self._statuses.items() if status}

    def _judge_all(self, jobs: list[Store], is_signalled: bool) -> int | None:
        if not (failed := self._failed()):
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
            _say(f"the job has failed, since rank {first} {_explain(failed[first])}")
        return _exit_status.as_in_a_shell(failed[first])

    def _judge_survivors(self, store: Store, jobs: list[Store], min_ranks: int) -> int | None:
        failed = self._failed()
        lost = self._left_behind(store, jobs[-1]) if jobs else {}
        lost |= {rank: _explain(status) for rank, status in failed.items()}
        for rank in sorted(lost.keys() - self._lost.keys()):
            _say(f"rank {rank} is lost: it {lost[rank]}")
        self._lost |= lost

        left = self._size - len(lost)
        if lost and not store.check([records.STARTED]):
            _say("the job has failed, since that rank was lost before all had started")
        elif left < min_ranks:
            _say(f"the job has failed, with {left} of {self._size} ranks left and --min-ranks {min_ranks}")
        elif len(self._statuses.keys() | lost) < self._size:
            return None
        elif unnoticed := [rank for rank in lost if not (jobs and records.is_dropped(jobs[-1], rank))]:
            _say(f"the job has failed, since no rank called recover after rank {unnoticed[0]} was lost")
            return _exit_status.as_in_a_shell(failed.get(unnoticed[0], 1))
        else:
            if lost:
                _say(f"the job has finished on {left} of {self._size} ranks")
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
        if (count := peek(store, f"supervisor/polls/{rank}")) is None:  # it is this supervisor's own
            return False
        if rank not in self._polls or self._polls[rank][0] != count:
            self._polls[rank] = (count, time.monotonic())
        return time.monotonic() - self._polls[rank][1] > _SECONDS_OF_ABSENCE


def _explain(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
