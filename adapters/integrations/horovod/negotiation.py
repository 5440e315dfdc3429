"""Finding out which operations every rank of a process set has submitted.

In each round, every rank tells all the others what it has submitted since the last one. So all ranks keep the same
table, and take the same operations out of it in the same order, without a leader.
"""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, TypeAlias

import msgspec
import torch

from ..._call_site import Site
from ..._collectives.channel import Channel
from ..._collectives.handshake import Handshake
from ..._collectives.tensors import DTYPE_NAMES
from ..._communicator.mismatch import shorten
from ..._communicator.operation import CallContext, Operation
from ..._communicator.streams import CallStreams
from ..._communicator.watchdog import InspectWait
from ..._errors import MalformedError, MismatchError, name_ranks
from ..._future import Future
from .reduction import Reduction

Tensors: TypeAlias = Sequence[torch.Tensor]
Collectives: TypeAlias = Sequence[Operation]

JOIN = "join()"

_ANY_LENGTH = -1


def key_of(kind: str, name: str) -> str:
    """Operations match by key: `allreduce "loss"`, `unnamed operation 3`, or `JOIN`."""
    return f'{kind} "{name}"'


class TensorSpec(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    is_cpu: bool

    def __str__(self) -> str:
        lengths = ", ".join("any" if length == _ANY_LENGTH else str(length) for length in self.shape)
        return f"{'' if self.is_cpu else 'GPU '}{self.dtype}[{lengths}]"


def specs_of(tensors: Tensors, *, any_length: bool = False) -> list[TensorSpec]:
    return [
        TensorSpec(DTYPE_NAMES[x.dtype], (_ANY_LENGTH, *x.shape[1:]) if any_length else tuple(x.shape), x.is_cpu)
        for x in tensors
    ]


class Description(msgspec.Struct, array_like=True):
    """What the ranks must agree on."""

    kind: str
    tensors: list[TensorSpec] = []
    reduction: Reduction | None = None
    root: int | None = None  # a world rank

    def __str__(self) -> str:
        arguments = [*self.tensors, self.reduction, None if self.root is None else f"root_rank={self.root}"]
        return f"{self.kind}({', '.join(str(each) for each in arguments if each)})"


class Entry(msgspec.Struct, array_like=True):
    """What the other ranks are told of a request."""

    key: str
    description: Description
    site: str
    turn: int  # for `join`: larger on a rank that has called it later
    is_late: bool  # for a gradient: submitted by the optimizer's `synchronize`, since backward had not completed it


Entries: TypeAlias = dict[int, Entry]
"""The entries of one key by world rank, in the order of submission."""


class Request:
    """An operation, from its submission until the program has its result. `operations.py` has the subclasses."""

    kind: ClassVar[str]
    key = ""  # if it stays empty, the coordinator gives it a number
    description: Description
    tensors: Tensors = ()  # those that it reads or writes
    result: Any = None
    fuses_by: Hashable = None  # requests of one class that agree in this run as one batch, unless it is None
    turn = 0  # see `Entry` for these two
    is_late = False

    # The coordinator's part.
    site: Site
    submitted: float
    matched = 0.0  # when every rank was known to have submitted it
    future: Future[None]
    streams: CallStreams | None = None
    entries: Entries  # every rank's; empty until they have all submitted it
    is_started = False  # whether it is left to a worker
    is_announced = False
    is_wait_optional = False
    is_wait_cancelled = False  # by whoever finds that an optional wait is a deadlock

    def collectives(self, batch: Any) -> Collectives:
        """What to run for `batch`, a list of requests that begins with this one. The peers are told of an error."""
        return []

    def finish(self, outputs: list[Any]) -> None:
        """Complete `result`, given the output of each collective."""

    def stand_in_for(self, description: Description) -> "Request":
        """For `join`: the zeros that this rank contributes to an allreduce of the other ranks."""
        raise NotImplementedError

    def release_tensors(self) -> None:
        self.tensors = ()
        self.result = self.streams = None

    @property
    def has_late_member(self) -> bool:
        return any(entry.is_late for entry in self.entries.values())


class Announcement(msgspec.Struct, array_like=True):
    entries: list[Entry]
    is_blocked: bool  # whether the program is waiting for an operation of this process set


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Announcement).decode


class Round(Operation):
    def __init__(self, announcement: Announcement, inspect_wait: InspectWait) -> None:
        self._own = _encode(announcement)
        self.inspect_wait = self._inspect_wait = inspect_wait

    def communicate(self, context: CallContext) -> None:
        # The watchdog would never look: ranks that wait for different names end every round at once.
        self._inspect_wait(context.call, context.watchdog)
        self._everyones = Handshake(Channel(context), metadata=self._own).metadata

    def result(self) -> list[Announcement]:
        try:
            return [*map(_decode, self._everyones)]
        except msgspec.DecodeError as error:
            raise MalformedError(f"a rank's list of operations is malformed ({error})") from None


class Table:
    """The operations that some ranks have submitted, and others have not yet."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._entries: dict[str, Entries] = {}

    def update(self, announcements: Sequence[Announcement]) -> dict[str, Entries]:
        """Add a round's announcements. Take out what every rank has submitted, except ranks that have joined."""
        touched: dict[str, None] = {}
        for rank, announcement in zip(self._ranks, announcements, strict=True):
            for entry in announcement.entries:
                self._entries.setdefault(entry.key, {})[rank] = entry
                touched[entry.key] = None
        joined = self._entries.get(JOIN, {})
        # A rank that joins may complete any operation. `join` itself comes last.
        candidates = sorted(self._entries, key=JOIN.__eq__) if JOIN in touched else touched
        complete = [key for key in candidates if len(self._entries[key].keys() | joined.keys()) == len(self._ranks)]
        return {key: self._entries.pop(key) for key in complete}


def find_mismatch(entries: Entries, ranks: Sequence[int]) -> MismatchError | None:
    descriptions = [entry.description for entry in entries.values()]
    if descriptions.count(descriptions[0]) < len(descriptions):
        members = sorted(entries)
        by_line: dict[str, list[int]] = {}
        for rank, text in zip(members, shorten([str(entries[rank].description) for rank in members]), strict=True):
            by_line.setdefault(f"{text}, at {entries[rank].site}", []).append(rank)
        listing = "".join(f"\n  {name_ranks(alike)}: {line}" for line, alike in by_line.items())
        return MismatchError(f"the ranks disagree.{listing}\nMake them agree. The process set is still usable.")
    if len(entries) < len(ranks) and descriptions[0].kind not in ("allreduce", "barrier"):
        joined = [rank for rank in ranks if rank not in entries]
        return MismatchError(f"join() has been called on {name_ranks(joined)}, so only allreduce can run.")
    return None
