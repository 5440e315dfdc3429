"""The calls that carry no value."""

from __future__ import annotations

from .._base.errors import summarize
from .._lanes import making
from .._lanes.watch import Watch
from .link import Link
from .mismatch import REFUSED
from .opening import Opening


class Barrier:
    def communicate(self, watch: Watch) -> None:
        Opening(Link(watch), {})

    def result(self) -> None:
        return None


class Free(Barrier):
    def communicate(self, watch: Watch) -> None:
        if watch.lane.channel is not None:
            super().communicate(watch)
            making.release(watch)


class Refusal(Barrier):
    """Takes the place of a call whose arguments were refused, so that the peers hear why."""

    def __init__(self, reason: Exception, *, peers_open: bool) -> None:
        self._reason = summarize(reason)
        self._peers_open = peers_open

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        if not self._peers_open:
            raise RuntimeError(f"{self._reason} (with checks=False, this breaks the group)")
        Opening(link, {REFUSED: self._reason})
