"""`rankgroup run --min-ranks`: a parent for the ranks that outlives them.

A launcher ends the whole job when one of its processes fails. So inside a launcher each of those is a supervisor with
one rank as its child, and without one a single supervisor has all ranks. Rank 0's supervisor holds the job's store.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Mapping, Sequence
from functools import partial

from .._concurrency import thread_pool
from .._concurrency.waiting import Deadline
from .._control.store import Store, StoreConnector, peek
from .._control.store_client import StoreClient
from .._environment import descriptors
from .._environment.launcher import SUPERVISOR, Launch, is_torchrun_worker
from .._runtime.startup import StartupDeadline
from ..torch import bootstrap, store
from . import variables
from .children import Children
from .verdict import Judge, report_exit, say

_OUTCOME, _HAVE_READ = "supervisor/outcome", "supervisor/have-read"

_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_TO_READ_OUTCOME = 2.0
_SECONDS_FOR_A_SLOW_STORE = 10.0


def supervise(command: Sequence[str], launch: Launch, size: int | None, least: int, timeout: float) -> int:
    """`size` is the number of ranks to start, if no launcher has. Returns the exit status."""
    if size:
        server = store.serve(loopback=True)  # it runs for as long as this variable lives
        by_rank = variables.for_one_host(size, server.port)
    else:
        own = variables.agree(launch, timeout)
        address = {name: own[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
        size, by_rank = int(own["WORLD_SIZE"]), {int(own["RANK"]): address if is_torchrun_worker() else own}
        if 0 in by_rank:
            server = store.serve(loopback=own["GROUP_WORLD_SIZE"] == "1", port=int(own["MASTER_PORT"]))
    if least > size:  # the command has checked that, unless its launcher does not tell the size
        say(f"--min-ranks is {least}, but the job has only {size} ranks")
        return 2
    if 0 in by_rank and (shortage := descriptors.make_room(32 + 8 * size, f"a job of {size} ranks")):
        say(f"the supervisor {shortage}")
        return 2
    supervisor = _Supervisor(by_rank, Judge(size, least) if 0 in by_rank else None, timeout)
    return supervisor.run(command, others=size - len(by_rank))


class _Supervisor:
    def __init__(self, by_rank: Mapping[int, Mapping[str, str]], judge: Judge | None, timeout: float) -> None:
        own = next(iter(by_rank.values()))
        address = bootstrap.Address(own["MASTER_ADDR"], int(own["MASTER_PORT"]), "the link to rank 0's host")
        added = {"TORCHELASTIC_USE_AGENT_STORE": "True", SUPERVISOR: f"{address.host} {address.port}"}
        self._by_rank, self._judge = {rank: {**each, **added} for rank, each in by_rank.items()}, judge
        connection = bootstrap.connect(address, timeout, StartupDeadline(timeout).wait)
        self._client = StoreClient(StoreConnector(lambda: connection))
        self._children = Children()
        self._signal: signal.Signals | None = None

    def run(self, command: Sequence[str], others: int) -> int:
        """`others` is the number of other supervisors."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda caught, _: setattr(self, "_signal", signal.Signals(caught)))
        try:
            for rank, own in self._by_rank.items():
                self._children.start(rank, command, own)
            status = self._await_outcome()
        finally:
            self._children.end_all(self._signal or signal.SIGTERM)
        if not self._signal:
            self._client.attempt(lambda store: store.add(_HAVE_READ, 1))
            if self._judge:
                self._client.until(lambda store: store.add(_HAVE_READ, 0) > others)(_SECONDS_TO_READ_OUTCOME)
        self._client.stop()
        thread_pool.stop()
        return status

    def _await_outcome(self) -> int:
        patience = Deadline()
        while not self._signal:
            for rank, status in self._children.collect_ended().items():
                self._client.attempt(partial(report_exit, rank=rank, status=status))
            if not self._client.is_stalled and (outcome := self._client.attempt(self._outcome)):
                return int(outcome)
            if self._children.running or not (self._client.is_stalled or self._client.lost):
                patience = Deadline(_SECONDS_FOR_A_SLOW_STORE)
            elif patience.expired or self._client.lost:
                # Any other status would make the launcher end the ranks that still have the store.
                say(f"the store on rank 0's host cannot be reached, so rank {min(self._by_rank)} has left the job")
                return 0
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return 128 + self._signal

    def _outcome(self, store: Store) -> str | None:
        if self._judge and not store.check([_OUTCOME]) and (status := self._judge.judge(store)) is not None:
            store.set(_OUTCOME, str(status))
        return peek(store, _OUTCOME)
