"""The state of a call, of the lane in which it takes its turn, and of the bond that carries it."""

from __future__ import annotations

import functools
import hashlib
import threading
import time
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from .._base.backend import Blueprint, Channel, Members
from .._base.errors import GroupBrokenError, MismatchError, PeerTimeoutError, show_group
from .._base.sites import Site
from .._base.waiting import Deadline
from .._control.builder import Builder
from .._control.notices import Verdict
from .._trace.files import State

Terms: TypeAlias = Mapping[str, str]
"""What the members of a call must agree on, besides the collective and the order of ranks."""

REFUSED = "refused"

LeafSpec: TypeAlias = Sequence[Any]
"""A leaf's kind, dtype and shape."""

LEAVES_RECORDED = 16


class Stream(NamedTuple):
    """One end of the messages that go from one rank to another under one tag."""

    end: Literal["send", "recv"]
    sender: int
    receiver: int
    tag: int
    context: str = ""  # each has its own pairs

    @property
    def ranks(self) -> tuple[int, ...]:
        return (self.sender,) if self.sender == self.receiver else (self.sender, self.receiver)

    @property
    def peer(self) -> int:
        return self.receiver if self.end == "send" else self.sender

    def __str__(self) -> str:
        return f"{'to' if self.end == 'send' else 'from'} rank {self.peer}{f' with tag {self.tag}' if self.tag else ''}"


Address: TypeAlias = Members | Stream
"""Which lane a call takes."""


@dataclass(eq=False, slots=True)
class Call:
    """Also the flight recorder's entry, so it never refers to data. Times are monotonic, and 0 until reached."""

    name: str
    ranks: tuple[int, ...]  # in the caller's order
    deadline: Deadline
    site: Site
    local_rank: int
    counts: bool = True  # False if the members need not all make this call
    stream: Stream | None = None
    terms: Terms = field(default_factory=dict)  # until it ends
    fingerprint: bytes = b""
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
        return f"{self.name} #{self.number} {self.whom}"

    @property
    def whom(self) -> str:
        return str(self.stream) if self.stream else f"on {show_group(self.ranks)}"

    def describe(self, terms: Terms, leaves: Sequence[LeafSpec], leaf_count: int) -> Call:
        self.terms, self.leaves, self.leaf_count = terms, leaves[:LEAVES_RECORDED], leaf_count
        self.fingerprint, self.arguments = _digest(self.name, self.ranks, *terms.items())
        return self

    def end(self, error: BaseException | None) -> None:
        if error is None or isinstance(error, MismatchError):
            self.state = "refused" if REFUSED in self.terms else "mismatched" if error else "completed"
        else:
            self.state = _STATES.get(type(error), "failed")
        self.terms, self.ended = {}, time.monotonic()


@functools.lru_cache(256)
def _digest(name: str, ranks: tuple[int, ...], *terms: tuple[str, str]) -> tuple[bytes, Terms]:
    # A value's outline and a refusal's reason may hold the program's dict keys, which count as data.
    arguments = {term: text for term, text in terms if term != REFUSED}
    if "value" in arguments:
        arguments["value"] = f"{zlib.crc32(arguments['value'].encode(errors='replace')):08x}"
    return hashlib.blake2b(repr((name, ranks, sorted(terms))).encode(), digest_size=16).digest(), arguments


_STATES: dict[type, State] = {PeerTimeoutError: "timed out", GroupBrokenError: "broken"}


@dataclass(eq=False, slots=True)
class Bond:
    """What some ranks share, and what breaks. A group's has one lane; a pair's has one for each stream."""

    members: Members
    name: str
    builder: Builder
    is_pair: bool
    making: threading.Lock = field(default_factory=threading.Lock)
    blueprint: Blueprint | None = None
    channel: Channel | None = None
    verdict: Verdict | None = None


@dataclass(eq=False, slots=True)
class Lane:
    """Calls that match the peers' by their order. Its name is the same on all of them."""

    address: Address
    name: str
    bond: Bond
    calls: deque[Call] = field(default_factory=deque)  # the first one is running
    runner: int | None = None  # the program's thread, if that is what runs it
    begun: int = 0
    finished: int = 0
    dead_end: Verdict | None = None  # the peer has shut down, though its other streams may still hold messages
    timed_out: Call | None = None

    @property
    def verdict(self) -> Verdict | None:
        return self.bond.verdict or self.dead_end
