"""The state of one set of members, and of one call on it."""

from __future__ import annotations

import time
import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .._base.backend import Blueprint, Channel, Members
from .._base.errors import GroupBrokenError, MismatchError, PeerTimeoutError, show_group
from .._base.sites import Site
from .._base.waiting import Deadline
from .._control.notices import Verdict
from .._trace.files import State

Terms: TypeAlias = dict[str, str]
"""What the members of a call must agree on, besides the collective and the order of ranks."""

REFUSED = "refused"

LeafSpec: TypeAlias = Sequence[Any]
"""A leaf's kind, dtype and shape."""

LEAVES_RECORDED = 16


@dataclass(eq=False, slots=True)
class Call:
    """Also the flight recorder's entry, so it never refers to data. Times are monotonic, and 0 until reached."""

    name: str
    ranks: tuple[int, ...]  # in the caller's order
    deadline: Deadline
    site: Site
    local_rank: int
    counts: bool = True  # False if the members need not all make this call
    terms: Terms = field(default_factory=dict)
    arguments: Terms = field(default_factory=dict)  # the terms as recorded
    leaves: Sequence[LeafSpec] = ()
    leaf_count: int = 0
    group: str = ""
    making: str | None = None
    number: int = 0  # on its lane, from 1; given when its turn comes
    state: State = "queued"
    waiter: int | None = None  # the thread that is blocked on it
    called: float = field(default_factory=time.monotonic)
    began: float = 0.0
    met: float = 0.0
    ended: float = 0.0

    @property
    def title(self) -> str:
        return f"{self.name} #{self.number} on {show_group(self.ranks)}"

    def describe(self, terms: Terms, leaves: Sequence[LeafSpec], leaf_count: int) -> Call:
        self.terms, self.leaves, self.leaf_count = terms, leaves[:LEAVES_RECORDED], leaf_count
        # A value's outline and a refusal's reason may hold the program's dict keys, which count as data.
        self.arguments = {name: text for name, text in terms.items() if name != REFUSED}
        if "value" in terms:
            self.arguments["value"] = f"{zlib.crc32(terms['value'].encode(errors='replace')):08x}"
        return self

    def end(self, error: BaseException | None) -> None:
        if error is None or isinstance(error, MismatchError):
            self.state = "refused" if REFUSED in self.terms else "mismatched" if error else "completed"
        else:
            self.state = _STATES.get(type(error), "failed")
        self.terms, self.ended = {}, time.monotonic()


_STATES: dict[type, State] = {PeerTimeoutError: "timed out", GroupBrokenError: "broken"}


@dataclass(eq=False, slots=True)
class Lane:
    members: Members
    name: str
    calls: deque[Call] = field(default_factory=deque)  # the first one is running
    runner: int | None = None  # the program's thread, if that is what runs it
    begun: int = 0
    finished: int = 0
    blueprint: Blueprint | None = None
    channel: Channel | None = None
    verdict: Verdict | None = None
    timed_out: Call | None = None
