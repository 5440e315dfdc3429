"""How a tensor is distributed along one axis of a grid of ranks."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from .._arguments import MAX_RANKS, as_integer, read_dim


@dataclass(frozen=True, init=False, repr=False)
class Shard:
    """The ranks hold consecutive slices along `dim`.

    As a source they may be of any sizes. As a destination they are cut as by `torch.chunk`, with empty
    pieces for the ranks left over, unless `sizes` gives one for each rank.
    """

    dim: int
    sizes: tuple[int, ...] | None

    def __init__(self, dim: int, sizes: Iterable[int] | None = None) -> None:
        object.__setattr__(self, "dim", read_dim(dim))
        object.__setattr__(self, "sizes", None if sizes is None else _read_sizes(sizes))

    def __repr__(self) -> str:
        return f"Shard({self.dim}{'' if self.sizes is None else f', sizes={list(self.sizes)}'})"


@dataclass(frozen=True)
class Replicate:
    """Each rank holds the same elements."""


@dataclass(frozen=True)
class Partial:
    """The ranks hold addends of the tensor. It describes a source or a gradient, not a destination."""


Placement: TypeAlias = Shard | Replicate | Partial
Placements: TypeAlias = tuple[Placement, ...]

WrittenPlacement: TypeAlias = tuple[int, list[int] | None] | bool
"""In JSON: a shard's dim and sizes, or else whether it is partial."""


class Grid(NamedTuple):
    """World ranks in row-major order, with a shape: a device mesh without names."""

    ranks: tuple[int, ...]
    shape: tuple[int, ...]

    def rows(self) -> list[Grid]:
        """Its slices along the first axis."""
        step = len(self.ranks) // self.shape[0]
        return [Grid(self.ranks[start : start + step], self.shape[1:]) for start in range(0, len(self.ranks), step)]

    def nested(self) -> Any:
        return [row.nested() for row in self.rows()] if self.shape else self.ranks[0]


def lengths(shard: Shard, extent: int, count: int) -> Sequence[int]:
    """The length of each of `count` ranks' slices of a dimension of size `extent`. Raises `ValueError`."""
    if shard.sizes is None:
        step = -(-extent // count)
        return [max(min(step, extent - index * step), 0) for index in range(count)]
    if sum(shard.sizes) != extent:
        raise ValueError(f"sizes {list(shard.sizes)} add up to {sum(shard.sizes)}, but dim {shard.dim} has {extent}")
    return shard.sizes


def check_count(shard: Shard, count: int) -> None:
    if shard.sizes is not None and len(shard.sizes) != count:
        raise ValueError(f"sizes must be {count} integers from 0 up, one for each member, got {list(shard.sizes)}")


def show(placements: Placements) -> str:
    return str(placements[0] if len(placements) == 1 else list(placements))


def write(placements: Placements) -> list[Any]:
    return [(each.dim, each.sizes) if isinstance(each, Shard) else each == Partial() for each in placements]


def read(written: Iterable[WrittenPlacement]) -> Placements:
    return tuple((Partial() if each else Replicate()) if isinstance(each, bool) else Shard(*each) for each in written)


def _read_sizes(sizes: Any) -> tuple[int, ...]:
    listed = [as_integer(each) for each in islice(sizes, MAX_RANKS + 1)] if isinstance(sizes, Iterable) else [None]
    checked = tuple(each for each in listed if each is not None and each >= 0)
    if len(checked) < len(listed) or len(listed) > MAX_RANKS:
        raise ValueError(f"sizes must be integers from 0 up, one for each member, got {reprlib.repr(sizes)}")
    return checked
