"""The calls that carry no value."""

from __future__ import annotations

from .._base.errors import summarize
from .._lanes import making
from .._lanes.lane import REFUSED
from .._lanes.watch import Watch
from . import opening
from .link import Link
from .operation import Operation


class Barrier(Operation):
    def communicate(self, watch: Watch) -> None:
        opening.check(Link(watch))


class Free(Barrier):
    def communicate(self, watch: Watch) -> None:
        if watch.bond.channel is not None:
            super().communicate(watch)
            making.release(watch)


class Refusal(Operation):
    """Takes the place of a call whose arguments were refused, so that the peers hear why."""

    def __init__(self, reason: Exception, *, peers_open: bool) -> None:
        self.terms = {REFUSED: summarize(reason)}
        self._peers_open = peers_open

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        if not self._peers_open:
            raise RuntimeError(f"{self.terms[REFUSED]} (with checks=False, this breaks the group)")
        opening.check(link)
