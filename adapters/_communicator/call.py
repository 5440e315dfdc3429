"""One call of a collective, send or recv: what its members must agree on, and its state while it runs."""

from __future__ import annotations

import functools
import hashlib
import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
import torch

from .._cache import Cache
from .._call_site import Site, waiting_thread
from .._errors import show_group
from .ranks import ResolvedGroup
from .trace_files import State

Fields: TypeAlias = tuple[tuple[str, str], ...]
"""A call's arguments as text, such as `(("value", "float32[4]"), ("op", "sum"))`."""

REFUSED = "refused"
"""The only field of a call whose arguments were refused. It holds the reason."""


class Signature(NamedTuple):
    name: str
    fingerprint: bytes  # a hash of the name, the order of the ranks and the fields, which the members compare
    arguments: Mapping[str, str]  # the fields as the flight recorder keeps them


signatures: Cache[Signature] = Cache()
"""By name, group and fields."""


def new_signature(name: str, group: ResolvedGroup, fields: Fields) -> Signature:
    # A value's structure and a refusal's reason may contain the program's dict keys, which a trace must not.
    arguments = {field: text for field, text in fields if field != REFUSED}
    if "value" in arguments:
        arguments["value"] = f"{zlib.crc32(arguments['value'].encode(errors='replace')):08x}"
    fingerprint = hashlib.blake2b(repr((name, group.ranks, sorted(fields))).encode(), digest_size=16).digest()
    size = 128 * len(group.ranks) + sum(len(text) for _, text in fields)
    return signatures.put((name, group, fields), Signature(name, fingerprint, arguments), size)


Direction: TypeAlias = Literal["send", "recv"]

LeafSpec: TypeAlias = Sequence[Any]
"""A leaf's kind, dtype and shape."""

_LEAVES_RECORDED = 16


class Leaves(msgspec.Struct, frozen=True):
    """What the flight recorder keeps of a call's value."""

    first: Sequence[LeafSpec] = ()
    count: int = 0
    nbytes: int = 0

    @staticmethod
    def of(specs: Sequence[LeafSpec]) -> Leaves:
        nbytes = sum([_item_bytes(dtype) * math.prod(shape) for _, dtype, shape in specs])
        return Leaves(specs[:_LEAVES_RECORDED], len(specs), nbytes)


NO_LEAVES = Leaves()


@functools.lru_cache(256)
def _item_bytes(dtype: str) -> int:
    """For a name of torch's, or of NumPy's as in `<f4`. Anything else counts as one byte."""
    if isinstance(torchs := vars(torch).get(dtype), torch.dtype):
        return torchs.itemsize
    return int(dtype[2:]) if dtype[2:].isdecimal() else 1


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
    leaves: Leaves
    envelope: Envelope | None = None
    is_numbered: bool = True  # whether it uses up a sequence number; False for a call that only connects
    delay: float = 0.0  # from `called` until its timeout starts to count; infinite until `start_clock`
    sequence: str = ""  # its series of calls, which are matched by order; set by `Communicators.queue_for`
    number: int = 0  # its sequence number, from 1; 0 until it begins
    generation: str | None = None  # see `GroupSpec.generation`
    state: State = "queued"
    waiter: int | None = None  # the thread that is blocked on it
    awaited: float = 0.0  # when the program began to wait for it
    awaited_by: int = 0  # see `waiting_thread`
    has_stalled: bool = False  # whether it has waited long enough for the stall warning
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
        return self.called + self.delay + self.timeout

    def start_clock(self) -> None:
        """For a call whose timeout counts from when the program first waits for it."""
        if self.delay == math.inf:
            self.delay = time.monotonic() - self.called

    def note_wait(self) -> None:
        if not self.awaited:
            self.awaited_by, self.awaited = waiting_thread(), time.monotonic()

    @property
    def title(self) -> str:
        """`all_reduce #3 on [0, 2]`, or `recv #1 from rank 2`."""
        return f"{self.name} #{self.number} {self.peers}"

    @property
    def peers(self) -> str:
        return str(self.envelope) if self.envelope else f"on {show_group(self.group.ranks)}"
