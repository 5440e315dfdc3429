"""The state of one set of members, and of one call on it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from .._base.backend import Blueprint, Channel, Members
from .._base.errors import show_group
from .._base.sites import Site
from .._base.waiting import Deadline
from .._control.notices import Verdict


@dataclass(eq=False, slots=True)
class Call:
    name: str
    ranks: tuple[int, ...]  # in the caller's order
    deadline: Deadline
    site: Site
    counts: bool = True  # False if the members need not all make this call
    number: int = 0  # on its lane, from 1; given when its turn comes
    began: float = 0.0

    @property
    def title(self) -> str:
        return f"{self.name} #{self.number} on {show_group(self.ranks)}"


@dataclass(eq=False, slots=True)
class Lane:
    members: Members
    name: str
    calls: deque[Call] = field(default_factory=deque)  # the first one is running
    begun: int = 0
    finished: int = 0
    blueprint: Blueprint | None = None
    channel: Channel | None = None
    verdict: Verdict | None = None
