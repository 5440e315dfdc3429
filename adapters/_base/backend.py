"""What a backend provides. It moves bytes and numbers; every rule of the library lives above it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch

from .waiting import Wait

Members: TypeAlias = tuple[int, ...]
"""World ranks in ascending order: what groups with the same members have in common."""

CPU = torch.device("cpu")

TAGS = range(1 << 15)
"""The least that MPI promises."""


class Bootstrap(ABC):
    """How the ranks first hear from each other, before there is a store or a group."""

    rank: int
    size: int

    @abstractmethod
    def share(self, mine: bytes, wait: Wait) -> list[bytes]:
        """Every rank's bytes, by rank."""

    def absent(self) -> Sequence[int]:
        """The ranks that a `share` is waiting for, where that can be known."""
        return ()

    @abstractmethod
    def close(self, wait: Wait) -> None: ...


class Channel(ABC):
    """One group's connection. Ranks are positions in its `Members`; tensors are flat and contiguous.

    One thread at a time uses it, and nothing is used again after a `wait` has raised.
    """

    # All three libraries get these right. Each gets some other pair wrong: NaN under min and max,
    # overflow in narrow integers, rounding in half precision.
    reducible: ClassVar[frozenset[tuple[torch.dtype, str]]] = frozenset(
        [(dtype, op) for dtype in (torch.float32, torch.float64) for op in ("sum", "prod")]
        + [(dtype, op) for dtype in (torch.int32, torch.int64) for op in ("sum", "prod", "min", "max")]
    )

    is_slow_to_reduce: ClassVar[bool] = False
    """Whether, among a few members, `all_reduce` takes longer than handing slices round."""

    chunks_at_once: ClassVar[int] = 1
    """How many `all_reduce` may be given together: more, if its own scratch memory does not grow with them."""

    @abstractmethod
    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        """Send each member its message, and return theirs, which stay valid until the next exchange.

        The entry for this rank is empty. Lengths are unknown to the receiver but at most `capacity`,
        and a received message may have bytes of no meaning after its end.
        """

    @abstractmethod
    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        """Fill `receives[i]` with what member i sends here. Bytes; the entries for this rank are empty."""

    def all_gather(self, places: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        """Fill `places[i]` with what member i has there. Bytes."""
        nothing = places[own][:0]
        sends = [nothing if member == own else places[own] for member in range(len(places))]
        self.all_to_all(sends, [*places[:own], nothing, *places[own + 1 :]], wait)

    @abstractmethod
    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        """Overwrite `buffer` with the root's. Bytes."""

    @abstractmethod
    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        """Reduce in place. The dtype and `op` are in `reducible`."""

    def carrier(self, own: torch.device, wait: Wait) -> torch.device:
        """Where accelerator data must lie to be passed in: on this rank's `own`, or on the CPU. A collective."""
        return CPU

    @abstractmethod
    def native(self) -> Any:
        """The library's own group, for the program's use. Our traffic never mixes with the program's."""

    @abstractmethod
    def close(self, *, broken: bool) -> None:
        """Release what was made for the group. `broken`: some member may have abandoned a primitive."""


class DirectChannel(Channel):
    """Also carries messages from one member to another. Each tag and direction may have a thread of its own.

    Messages are bytes on the CPU, and arrive in order. `expected`: the peer is known to be at its end already.
    """

    @abstractmethod
    def send(self, messages: Sequence[torch.Tensor], peer: int, tag: int, wait: Wait, *, expected: bool) -> None:
        """Return once the peer has asked for every message, so that no program comes to rely on buffering."""

    @abstractmethod
    def receive(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, wait: Wait, *, expected: bool) -> None:
        """Fill each buffer from the next message, which may be shorter."""


@dataclass(frozen=True)
class Blueprint:
    """A group that all of its members have agreed to make."""

    members: Members
    name: str
    key: str  # unique to this making
    has_native: bool = True  # False where the program cannot ask for it


class Backend(ABC):
    name: ClassVar[str]

    makes_in_order: ClassVar[bool] = False
    """Whether overlapping groups must be made, and closed, in the same order by everyone."""

    makes_everywhere: ClassVar[bool] = False
    """Whether non-members too must make and close every group."""

    rank: int
    size: int

    fixed_groups: Sequence[Members] | None = None
    """The only groups that can be made, where the library sets such a limit."""

    stand_in: Backend | None = None
    """For a library without `DirectChannel`s: what makes those, and any group outside `fixed_groups`."""

    subgroup_warning: str | None = None

    @abstractmethod
    def make(self, blueprint: Blueprint, seconds: float) -> Channel:
        """Called only once every member is present, since it cannot be cancelled."""

    @abstractmethod
    def close(self) -> None:
        """Stop what this object started, and nothing that it borrowed."""


class NativeGroup(NamedTuple):
    """What a backend can tell about one of its library's group objects."""

    ranks: Sequence[int] | None  # None where this process is not a member
    alive: bool
    world: tuple[int, int] | None = None  # this process's rank, and the size, in the world that they number
