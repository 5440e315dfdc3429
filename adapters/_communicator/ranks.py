"""From every accepted form of a group to checked world ranks, and from those to a communicator's id."""

from __future__ import annotations

import importlib
import math
import reprlib
import weakref
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arguments import MAX_RANKS, as_integer
from .._cache import cached
from .._errors import InvalidGroupError, show_group
from .._process import is_imported
from .._transport.backend import GroupInfo, Members


class CommunicatorId(NamedTuple):
    """Communicators with different ids share nothing: no connection, no order of calls, no store key."""

    members: Members
    context: str = ""  # separates users of the same members, such as two `dist.new_group`s

    def name(self, group_name: str, epoch: str) -> str:
        """The communicator's name in the store and in traces.

        `group_name` is the name of its sorted members. `epoch` tells it from the broken ones that it has replaced.
        """
        return "-".join(filter(None, (group_name, self.context, epoch and f"epoch{epoch}")))


@dataclass(frozen=True, eq=False, slots=True)
class ResolvedGroup:
    """A list of ranks as this rank sees it. A position is an index into `ranks`."""

    ranks: tuple[int, ...]  # in the caller's order
    id: CommunicatorId
    position: int | None  # of this rank; None if it is not a member
    order: Sequence[int] | None  # the position of each of the sorted members; None if `ranks` is sorted


@cached(lambda ranks, *_: 128 * len(ranks))
def resolve(ranks: tuple[int, ...], context: str, rank: int) -> ResolvedGroup:
    members = tuple(sorted(ranks))
    order = None if ranks == members else sorted(range(len(ranks)), key=ranks.__getitem__)
    return ResolvedGroup(ranks, CommunicatorId(members, context), ranks.index(rank) if rank in ranks else None, order)


# A library's objects can exist only once the program has imported it, so we never import one to look.
_READERS = {
    "torch.distributed": "..torch.backend",
    "mpi4py.MPI": "..mpi.backend",
    "horovod.torch": "..horovod.engine",
}

# On MPI and Horovod a destroyed group looks like a non-member's, so remember which ones were once valid.
_seen_alive: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def read_group(group: Any, world: tuple[int, int] | None) -> tuple[int, ...] | None:
    """The ranks, or None for a library's "not a member". `world` is this job's rank and size, if known."""
    native = None if type(group) in (list, tuple) else _read_native(group)
    if native is None:
        return read_ranks(group)
    if native.alive:
        remember(group)
    elif _seen_alive.get(id(group)) is group or native.ranks == ():
        raise InvalidGroupError(f"this {type(group).__name__} has been destroyed; make it again, or pass its ranks")
    if world and native.world and native.world != world:
        raise InvalidGroupError(
            f"this {type(group).__name__} belongs to a world in which this process is rank {native.world[0]} "
            f"of {native.world[1]}, but here it is rank {world[0]} of {world[1]}; pass a list of ranks"
        )
    return None if native.ranks is None else read_ranks(native.ranks)


def remember(native: object) -> None:
    if native is not None and not isinstance(native, int):
        _seen_alive[id(native)] = native


def read_ranks(ranks: Any, what: str = "a group") -> tuple[int, ...]:
    """Distinct, non-negative integers, at least one."""
    if isinstance(ranks, torch.Tensor | np.ndarray) and math.prod(ranks.shape) <= MAX_RANKS:
        ranks = ranks.tolist()
    if isinstance(ranks, str | bytes | bytearray | Mapping) or not isinstance(ranks, Iterable):
        raise InvalidGroupError(f"{what} must be a list of ranks, such as [0, 2], got {reprlib.repr(ranks)}")
    if isinstance(ranks, torch.Tensor | np.ndarray) or len(numbers := list(islice(ranks, MAX_RANKS + 1))) > MAX_RANKS:
        raise InvalidGroupError(f"{what} may hold at most {MAX_RANKS:,} ranks, got {reprlib.repr(ranks)}")
    if set(map(type, numbers)) != {int} or min(numbers) < 0:
        numbers = [read_rank(rank, f"each rank of {what}") for rank in numbers]
    if not numbers:
        raise InvalidGroupError(f"{what} needs at least one rank, got none")
    if len(set(numbers)) < len(numbers):
        raise InvalidGroupError(f"{what} may hold each rank once, got {show_group(numbers)}")
    return tuple(sorted(numbers) if isinstance(ranks, Set) else numbers)


def read_rank(rank: Any, what: str) -> int:
    number = as_integer(rank)
    if number is None or number < 0:
        raise InvalidGroupError(f"{what} must be an integer from 0 up, got {reprlib.repr(rank)}")
    return number


def check_range(ranks: tuple[int, ...], size: int) -> None:
    if max(ranks) >= size:
        raise InvalidGroupError(
            f"the group {show_group(ranks)} holds rank {max(ranks)}, but this job's ranks are 0 to {size - 1}"
        )


def _read_native(group: object) -> GroupInfo | None:
    for library, reader in _READERS.items():
        if is_imported(library):
            native: GroupInfo | None = importlib.import_module(reader, __package__).read_group(group)
            if native is not None:
                return native
    return None
