"""`Layout`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._communicator.ranks import read_ranks
from .._errors import InvalidGroupError
from .._redistribute.dtensors import from_torch
from .._redistribute.pieces import Side
from .._values import placements as placing
from .._values.placements import Grid, Partial, Placement, Placements, Replicate, Shard
from ..torch import arguments, dtensor
from .group import Group
from .mesh import Mesh


class Layout:
    """How a tensor is distributed over some ranks. Making one communicates nothing.

    `ranks` is a group, a nested list, a `Mesh` or a torch `DeviceMesh`. `placements` has one for each of its axes:
    `Shard`, `Replicate`, `Partial`, or torch's of those names. For a nested value it may be a function
    `(path, ndim) -> placements`, where `path` is the tuple of keys and indices that leads to a tensor.

        Layout([[0, 1], [2, 3]], [Replicate(), Shard(0)])    # ranks 0 and 2 hold the first half
    """

    def __init__(self, ranks: Any, placements: Any) -> None:
        self._grid = _read_grid(ranks)
        self._placements = placements if _is_function(placements) else _read_placements(placements, self._grid)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The world ranks, row by row."""
        return self._grid.ranks

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks along each axis."""
        return self._grid.shape

    @property
    def placements(self) -> Placements | Callable[[tuple[Any, ...], int], Any]:
        return self._placements

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Layout) else NotImplemented

    def __hash__(self) -> int:
        return hash((self._grid, self._placements))

    def __reduce__(self) -> tuple[type[Layout], tuple[Any, Any]]:
        return type(self), (self._grid.nested(), self._placements)

    def __repr__(self) -> str:
        placements = self._placements if callable(self._placements) else list(self._placements)
        return f"Layout({self._grid.nested()}, {placements})"


def side_of(given: Any, what: str) -> Side:
    """`given` is a `Layout`, or a plain group or mesh."""
    if isinstance(given, Layout):
        return (side_on if callable(given._placements) else Side)(given._grid, given._placements)
    if isinstance(given, Shard | Replicate | Partial) or from_torch(given):
        raise TypeError(f"{what} must be a Layout, such as Layout([0, 1], Shard(0)), or a group, got {given!r}")
    ranks = _read_grid(given).ranks
    return Side(Grid(ranks, (len(ranks),)), None)


def side_on(grid: Grid, placements: Any) -> Side:
    if _is_function(placements):
        return Side(grid, lambda path, ndim: _read_placements(placements(path, ndim), grid))
    return Side(grid, _read_placements(placements, grid))


def _read_grid(ranks: Any) -> Grid:
    if isinstance(ranks, Mesh):
        return Grid(ranks.ranks, tuple(ranks.shape.values()))
    ranks = arguments.unwrap_mesh(ranks)
    if isinstance(ranks, torch.Tensor | np.ndarray):
        ranks = ranks.tolist()
    if not (isinstance(ranks, list | tuple) and ranks and all(map(_is_row, ranks))):
        flat = Group(ranks).ranks
        return Grid(flat, (len(flat),))
    rows = [_read_grid(row) for row in ranks]
    if len({row.shape for row in rows}) > 1:
        raise InvalidGroupError(f"the rows of a layout's ranks must be equally long, got {ranks!r}")
    return Grid(read_ranks([rank for row in rows for rank in row.ranks], "a layout"), (len(rows), *rows[0].shape))


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple | range | Group) or getattr(item, "ndim", 0) > 0


def _read_placements(given: Any, grid: Grid) -> Placements:
    placements = tuple(map(_read_placement, given if isinstance(given, Sequence) else [given]))
    if len(placements) != len(grid.shape):
        raise ValueError(
            f"the ranks {grid.nested()} need {len(grid.shape)} placements, one for each axis, got {given!r}"
        )
    for placement, count in zip(placements, grid.shape, strict=True):
        if isinstance(placement, Shard):
            placing.check_count(placement, count)
    return placements


def _read_placement(given: object) -> Placement:
    if isinstance(given, Shard | Replicate | Partial):
        return given
    if placement := from_torch(given):
        return placement
    if dtensor.split_factor(given) is not None:
        raise TypeError(f"a Layout cannot hold {given!r}; pass the DTensors themselves, with a plain group of ranks")
    raise TypeError(f"a placement must be a Shard, a Replicate, or a Partial that sums, got {given!r}")


def _is_function(placements: object) -> bool:
    return callable(placements) and not isinstance(placements, type)  # a class is a typo for `Replicate()`
