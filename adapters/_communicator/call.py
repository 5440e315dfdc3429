"""One call of a collective, send or recv: its state while it runs, and its entry in the flight recorder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from .._call_site import Site
from .._errors import show_group
from .identity import ResolvedGroup
from .signature import Fields, Signature
from .trace_files import State

Direction: TypeAlias = Literal["send", "recv"]

LeafSpec: TypeAlias = Sequence[Any]
"""A leaf's kind, dtype and shape."""

LEAVES_RECORDED = 16


class Envelope(NamedTuple):
    """The address of a send or recv."""

    direction: Direction
    peer: int
    tag: int
    context: str = ""

    def __str__(self) -> str:
        tag = f" with tag {self.tag}" if self.tag else ""
        return f"{'to' if self.direction == 'send' else 'from'} rank {self.peer}{tag}"


class Call(msgspec.Struct, eq=False):
    """One call's state. It holds no tensors, because the flight recorder keeps it after the call has ended.

    Times are monotonic, and 0 until they are reached.
    """

    signature: Signature
    fields: Fields  # emptied when it ends, since they can be long
    group: ResolvedGroup
    site: Site
    called: float  # when the program made the call
    timeout: float
    leaves: Sequence[LeafSpec]
    leaf_count: int
    envelope: Envelope | None = None
    is_numbered: bool = True  # whether it uses up a sequence number; False for a call that only connects
    sequence: str = ""  # its series of calls, which are matched by order; set by `Communicators.queue_for`
    number: int = 0  # its sequence number, from 1; 0 until it begins
    generation: str | None = None  # see `GroupSpec.generation`
    state: State = "queued"
    waiter: int | None = None  # the thread that is blocked on it
    began: float = 0.0  # when it left the queue and began to run
    met: float = 0.0  # when all members were known to have arrived
    ended: float = 0.0
    describe_leaves: Callable[[], dict[str, str]] | None = None  # for a mismatch; dropped when the call ends
    warning: str | None = None  # issued once it has ended, since a warnings filter may turn it into an error

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def deadline(self) -> float:
        return self.called + self.timeout

    @property
    def title(self) -> str:
        """`all_reduce #3 on [0, 2]`, or `recv #1 from rank 2`."""
        return f"{self.name} #{self.number} {self.peers}"

    @property
    def peers(self) -> str:
        return str(self.envelope) if self.envelope else f"on {show_group(self.group.ranks)}"
