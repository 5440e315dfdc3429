"""One rank's share of the control plane, from start to stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from .._base.backend import Backend, Members
from .._base.store import Connect
from .._base.waiting import Deadline, Ready
from .agent import Agent
from .board import Board
from .builder import Builder, OrderedBuilder
from .notices import Report
from .threads import Clerk, StoreLostError

_BETWEEN_QUESTIONS = 5.0
_LEAST_PATIENCE = 60.0
_TO_READ_NOTICES = 1.0  # before a failing rank 0 takes the store with it


class Control:
    """With `fresh`, the store is this job's own, on rank 0, and every rank has a `Control`."""

    def __init__(
        self, backend: Backend, connect: Connect, report: Callable[[], Report], dump: Callable[[], None], *, fresh: bool
    ) -> None:
        self.backend = backend
        self.clerk = Clerk(connect)
        self.board = Board(self.clerk, backend.rank, backend.size, fresh=fresh)
        self.agent = Agent(self.clerk, backend.rank, report, dump)
        self._builder = OrderedBuilder(backend, self.clerk, connect) if backend.makes_in_order else Builder(backend)
        self._stand_in = Builder(backend.stand_in) if backend.stand_in else None
        if fresh:
            self.clerk.start()  # Python 3.12 would refuse to at exit
            self.agent.listen(connect)

    def builder_for(self, members: Members, *, direct: bool) -> Builder:
        fixed = self.backend.fixed_groups
        if self._stand_in and (direct or (fixed is not None and members not in fixed)):
            return self._stand_in
        return self._builder

    def leave(self, timeout: float, *, idle: bool, linger: float | None) -> None:
        """Wait for the peers, and release everything.

        `idle`: no call is running. `linger`: this rank is failing, and waits only so long.
        """
        together = False
        try:
            if self.board.fresh:
                all_retired = self.board.retire()
                with contextlib.suppress(StoreLostError):
                    if linger is None:
                        together = self._outwait_peers(all_retired, max(timeout, _LEAST_PATIENCE))
                    else:
                        all_retired(linger)
        finally:
            self.agent.stop()
            for builder in filter(None, (self._builder, self._stand_in)):
                if builder.stop() and idle and (together or not builder.backend.makes_everywhere):
                    builder.close_all(broken=(self.board.fresh and not together) or self.board.anything_broken())
            if self.board.fresh:
                all_done = self.board.sign_off()
                if self.backend.rank == 0:
                    with contextlib.suppress(StoreLostError):
                        all_done(30.0 if together else _TO_READ_NOTICES)
            self.clerk.stop()
            self.backend.close()

    def _outwait_peers(self, all_retired: Ready, patience: float) -> bool:
        """Peers may work on for days, so only silence runs out the clock. True if all have left in order."""
        deadline = Deadline(patience)
        while not all_retired(_BETWEEN_QUESTIONS):
            working = self.board.first_at_work()
            if working is not None and self.agent.inquire([working])[working]:
                deadline = Deadline(patience)
            elif deadline.expired:
                return False
        return self.board.all_left_well()
