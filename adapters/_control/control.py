"""One rank's share of the control plane, from start to stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from .._base.backend import Backend
from .._base.store import Connect
from .._base.waiting import Deadline
from .agent import Agent
from .board import Board
from .builder import Builder, OrderedBuilder
from .notices import Departure, Report
from .threads import Clerk, StoreLostError

_BETWEEN_QUESTIONS = 5.0
_LEAST_PATIENCE = 60.0


class Control:
    """With `fresh`, the store is this job's own, on rank 0, and every rank has a `Control`."""

    def __init__(self, backend: Backend, connect: Connect, report: Callable[[], Report], *, fresh: bool) -> None:
        self.backend = backend
        self.clerk = Clerk(connect)
        self.board = Board(self.clerk, backend.rank, backend.size, fresh=fresh)
        self.agent = Agent(self.clerk, backend.rank, report)
        self.builder = OrderedBuilder(backend, self.clerk, connect) if backend.makes_in_order else Builder(backend)
        if fresh:
            self.agent.listen(connect)

    def leave(self, departure: Departure, timeout: float, *, idle: bool) -> None:
        """Tell the peers, wait for them unless failing, and release everything. `idle`: no call is running."""
        waits = self.board.fresh and not departure["failure"]
        together = False
        try:
            self.board.depart(departure)
            together = waits and self._outwait_peers(max(timeout, _LEAST_PATIENCE))
        finally:
            self.agent.stop()
            if self.builder.stop() and idle and (together or not self.backend.makes_everywhere):
                self.builder.close_all(broken=(self.board.fresh and not together) or self.board.anything_broken())
            if self.board.fresh:
                all_done = self.board.sign_off()
                if waits and self.backend.rank == 0:
                    with contextlib.suppress(StoreLostError):
                        all_done(30.0 if together else 1.0)
            self.clerk.stop()
            self.backend.close()

    def _outwait_peers(self, patience: float) -> bool:
        """Peers may work on for days, so only silence runs out the clock. True if all have left in order."""
        all_left = self.board.all_left()
        deadline = Deadline(patience)
        try:
            while not all_left(_BETWEEN_QUESTIONS):
                everyone = range(self.backend.size)
                gone = self.board.departures(everyone)
                working = next((rank for rank in everyone if rank not in gone), self.backend.rank)
                if working != self.backend.rank and self.agent.inquire([working])[working]:
                    deadline = Deadline(patience)
                elif deadline.expired:
                    return False
        except StoreLostError:
            return False
        return self.board.all_left_well()
