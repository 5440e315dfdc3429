"""`rankgroup run -n` and `--min-ranks`: running the ranks as children of this process, which holds the job's store.

With `-n`, one supervisor has all ranks. Another launcher ends the whole job when one of its processes fails, so there
`--min-ranks` makes each of those a supervisor with one rank. Rank 0's then holds the store, and decides the outcome.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from .. import _exit_status, _network, _process, _thread_pool
from .._membership.launcher import SUPERVISOR, Launch, is_torchrun_worker
from .._membership.store import Store, StoreClient, StoreLostError, peek
from .._waiting import Deadline
from . import run_variables, run_verdict
from .run_verdict import Judge, say
from .supervisor import Supervisor

_OUTCOME, _FINISHED = "supervisor/outcome", "supervisor/finished"

_SECONDS_BETWEEN_POLLS = 0.05
_SECONDS_TO_READ_OUTCOME = 2.0
_SECONDS_FOR_A_SLOW_STORE = 10.0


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
    from .run_agreement import agree

    own, listener = agree(launch, options.timeout)
    rank, size = int(own["RANK"]), int(own["WORLD_SIZE"])
    if (
        options.min_ranks and options.min_ranks > size
    ):  # the command has checked that, unless the launcher hides the size
        say(f"--min-ranks is {options.min_ranks}, but the job has only {size} ranks")
        return 2
    if is_torchrun_worker():  # its own variables stay, except for the store's address
        own = {name: value for name, value in own.items() if name.startswith(("MASTER_", "HOROVOD_"))}
    return _run({rank: own}, size, listener, options)


def _run(by_rank: Mapping[int, Mapping[str, str]], size: int, listener: socket.socket | None, options: Options) -> int:
    if listener and (shortage := _process.reserve_descriptors(32 + 8 * size, f"a job of {size} ranks")):
        say(f"the supervisor {shortage}")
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
        judge = Judge(size, options.min_ranks, store.under) if listener else None
        status = _Watch(supervisor, client, judge, [*by_rank]).until_the_end()
        if len(by_rank) < size:
            _await_other_supervisors(supervisor, client, size, status)
        client.stop()
        _thread_pool.stop()
        return status
    finally:
        supervisor.kill()


class _Watch:
    """Reports this supervisor's ranks to the store, and reads the job's outcome from there."""

    def __init__(self, supervisor: Supervisor, client: StoreClient, judge: Judge | None, ranks: Sequence[int]) -> None:
        self._supervisor, self._client, self._judge, self._ranks = supervisor, client, judge, ranks

    def until_the_end(self) -> int:
        supervisor, client = self._supervisor, self._client
        outcome, patience = None, Deadline()
        while True:
            for rank, status in supervisor.poll().items():
                if status == -signal.SIGKILL and supervisor.is_overdue:
                    say(f"rank {rank} has been killed, since it did not end within the time of --grace")
                    status = -(supervisor.ending_signal or signal.SIGKILL)
                client.attempt(partial(run_verdict.report_exit, rank=rank, status=status))
            if not client.is_stalled:
                outcome = client.attempt(self._read_outcome) or outcome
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
                    say(f"the store on rank 0's host cannot be reached, so rank {self._ranks[0]} has left the job")
                    return 1 if self._judge else 0
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _read_outcome(self, store: Store) -> str | None:
        if self._judge is None:
            run_verdict.report_presence(store, self._ranks[0])
        elif (status := self._judge.judge(store, is_signalled=bool(self._supervisor.ending_signal))) is not None:
            store.compare_set(_OUTCOME, "", str(status))
        return peek(store, _OUTCOME)


def _await_other_supervisors(supervisor: Supervisor, client: StoreClient, size: int, status: int) -> None:
    """They need the store to read the outcome. And after a failing exit, the launcher would cut their grace short."""
    seconds = supervisor.grace_period.remaining if status and supervisor.grace_period else 0.0
    client.attempt(lambda store: store.add(_FINISHED, 1))
    with contextlib.suppress(StoreLostError):
        client.until(lambda store: store.add(_FINISHED, 0) >= size)(seconds + _SECONDS_TO_READ_OUTCOME)
