"""`Mesh`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arguments import MAX_RANKS, as_integer
from .._errors import InvalidGroupError, show_group
from . import current
from .group import Group, GroupLike


class Mesh:
    """Ranks in a grid with named axes, filled row by row: neighbours share the last axis.

    `Mesh({"dp": 2, "tp": 2})["tp"]` is `[0, 1]` on ranks 0 and 1, and `["dp"]` is `[0, 2]` on ranks 0 and 2.
    It covers the world unless `ranks` is given. One size may be -1 if the number of ranks is known.
    """

    def __init__(self, shape: Mapping[str, int], ranks: GroupLike = None) -> None:
        sizes = _read_sizes(shape)
        if abs(math.prod(sizes)) > MAX_RANKS:
            raise InvalidGroupError(f"a mesh may hold at most {MAX_RANKS:,} ranks, got {dict(shape)}")
        if ranks is not None:
            self._ranks = Group(ranks).ranks
        elif -1 in sizes or current.established():
            self._ranks = current.job().world
        else:
            self._ranks = tuple(range(math.prod(sizes)))
        known = abs(math.prod(sizes))
        sizes = [len(self._ranks) // known if size == -1 else size for size in sizes]
        if math.prod(sizes) != len(self._ranks):
            raise InvalidGroupError(
                f"a mesh of {dict(shape)} does not fit {len(self._ranks)} ranks; change a size, or pass ranks="
            )
        self._shape = dict(zip(shape, sizes, strict=True))

    @property
    def shape(self) -> dict[str, int]:
        return dict(self._shape)

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._ranks

    def __getitem__(self, axis: str) -> Group:
        """This rank's group along an axis."""
        if axis not in self._shape:
            raise InvalidGroupError(f"this mesh has the axes {list(self._shape)}, and no {axis!r}")
        rank = current.job().rank
        if rank not in self._ranks:
            raise InvalidGroupError(f"rank {rank} is not in the mesh of {show_group(self._ranks)}")
        return Group(next(line for line in self._lines(axis) if rank in line))

    def groups(self) -> list[Group]:
        """Every group along every axis, the same on all ranks: `init(groups=mesh.groups())`."""
        return list(dict.fromkeys(Group(line) for axis in self._shape for line in self._lines(axis)))

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Mesh) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[type[Mesh], tuple[dict[str, int], tuple[int, ...]]]:
        return type(self), (self._shape, self._ranks)

    def __repr__(self) -> str:
        return f"Mesh({self._shape}, ranks={list(self._ranks)})"

    def _identity(self) -> tuple[Any, ...]:
        return tuple(self._shape.items()), self._ranks

    def _lines(self, axis: str) -> list[list[int]]:
        grid = np.reshape(self._ranks, list(self._shape.values()))
        lines: list[list[int]] = (
            np.moveaxis(grid, list(self._shape).index(axis), -1).reshape(-1, self._shape[axis]).tolist()
        )
        return lines


def _read_sizes(shape: Mapping[str, int]) -> list[int]:
    named = isinstance(shape, Mapping) and all(isinstance(axis, str) for axis in shape)
    sizes = [as_integer(size) or 0 for size in shape.values()] if named else []
    if not sizes or sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise InvalidGroupError(
            f"a mesh needs named, positive sizes, of which one may be -1, such as {{'dp': -1, 'tp': 2}}; got {shape!r}"
        )
    return sizes
