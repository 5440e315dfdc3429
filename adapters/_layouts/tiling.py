"""Which part of one tensor each rank holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from .._cache import cached
from .._values.scalars import check_dim
from . import boxes
from .boxes import Box, Shape
from .placements import Grid, Placement, Placements, Replicate, Shard, lengths

BYTES_PER_RANK = 1000
"""Roughly what a tiling holds, for bounding caches."""


@dataclass(frozen=True, eq=False)
class Tiling:
    """A tree with a level for each axis of the grid, and a rank at each leaf."""

    box: Box
    held: Mapping[int, Box]  # the box of each rank in this subtree
    placement: Placement | None = None
    parts: Sequence[Tiling] = ()


@cached(lambda grid, *_: BYTES_PER_RANK * len(grid.ranks))
def from_pieces(grid: Grid, placements: Placements, shapes: tuple[Shape, ...]) -> Tiling:
    """`shapes` has each rank's piece's shape, in grid order. Raises `ValueError` if the pieces do not fit together."""
    if len(set(map(len, shapes))) > 1:
        raise ValueError("the pieces differ in their number of dimensions")
    by_rank, placements = dict(zip(grid.ranks, shapes, strict=True)), normalized(placements, shapes[0])

    def extent(part: Grid) -> Shape:
        if not part.shape:
            return by_rank[part.ranks[0]]
        return _joined([extent(row) for row in part.rows()], placements[-len(part.shape)])

    def measure(shard: Shard, part: Grid, box: Box) -> Sequence[int]:
        return [extent(row)[shard.dim] for row in part.rows()]

    return _tile(grid, placements, boxes.whole(extent(grid)), measure)


@cached(lambda grid, *_: BYTES_PER_RANK * len(grid.ranks))
def from_whole(grid: Grid, placements: Placements, shape: Shape) -> Tiling:
    """The tiling of a tensor of this shape. Raises `ValueError` if the placements do not fit it."""

    def measure(shard: Shard, part: Grid, box: Box) -> Sequence[int]:
        return lengths(shard, boxes.shape_of(box)[shard.dim], part.shape[0])

    return _tile(grid, normalized(placements, shape), boxes.whole(shape), measure)


def normalized(placements: Placements, shape: Shape) -> Placements:
    """The placements with non-negative dims. A 0-d tensor cannot be sharded, so its `Shard` becomes `Replicate`."""

    def normal(shard: Shard) -> Placement:
        if not shape:
            return Replicate()
        check_dim(shard.dim, shape)
        return Shard(shard.dim % len(shape), shard.sizes)

    return tuple(normal(each) if isinstance(each, Shard) else each for each in placements)


def _tile(grid: Grid, placements: Placements, box: Box, measure: Callable[[Shard, Grid, Box], Sequence[int]]) -> Tiling:
    if not placements:
        return Tiling(box, {grid.ranks[0]: box})
    placement, shares = placements[0], [box] * grid.shape[0]
    if isinstance(placement, Shard):
        sizes = measure(placement, grid, box)
        shares = [
            boxes.narrowed(box, placement.dim, end - n, n) for end, n in zip(accumulate(sizes), sizes, strict=True)
        ]
    parts = [_tile(row, placements[1:], share, measure) for row, share in zip(grid.rows(), shares, strict=True)]
    return Tiling(box, {rank: held for part in parts for rank, held in part.held.items()}, placement, parts)


def _joined(shapes: Sequence[Shape], placement: Placement) -> Shape:
    if not isinstance(placement, Shard):
        if len(set(shapes)) > 1:
            raise ValueError(f"the pieces of {placement} differ in shape")
        return shapes[0]
    dim, sizes = placement.dim, tuple(shape[placement.dim] for shape in shapes)
    if len({(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the pieces of {placement} differ in another dim than {dim}")
    if placement.sizes not in (None, sizes):
        raise ValueError(f"the pieces of {placement} have the sizes {list(sizes)}")
    return (*shapes[0][:dim], sum(sizes), *shapes[0][dim + 1 :])
