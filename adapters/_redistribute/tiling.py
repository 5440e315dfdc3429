"""Which part of one tensor each rank holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from .._arguments import check_dim
from .._cache import cached
from .._values.placements import Grid, Partial, Placement, Placements, Replicate, Shard, lengths
from . import boxes
from .boxes import Box, Shape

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


@cached(lambda parts: size_of(tiling for tiling, _ in parts) * 2)
def union(parts: tuple[tuple[Tiling, frozenset[int]], ...]) -> Tiling:
    """What some ranks of each of several tilings of a tensor hold. It has no tree, so it can only be a target."""
    held = {rank: box for tiling, ranks in parts for rank, box in tiling.held.items() if rank in ranks}
    return Tiling(parts[0][0].box, held)


@cached(lambda tiling, ranks: 2 * size_of([tiling]))
def within(tiling: Tiling, ranks: frozenset[int]) -> Tiling | None:
    """The tiling without the replicas that need other ranks than these. None if that leaves no replica."""
    return _pruned(tiling, ranks)


def addends(tiling: Tiling, rank: int) -> set[int]:
    """The ranks whose pieces add up with this one's, itself included."""

    def visit(own: Tiling, peers: Sequence[Tiling]) -> set[int]:
        if own.placement is None:
            return {other for peer in peers for other in peer.held}
        index = next(index for index, part in enumerate(own.parts) if rank in part.held)
        along = slice(None) if own.placement == Partial() else slice(index, index + 1)
        return visit(own.parts[index], [part for peer in peers for part in peer.parts[along]])

    return visit(tiling, [tiling])


def size_of(tilings: Iterable[Tiling]) -> int:
    """Roughly the bytes that they hold. The tensors of a model share a few."""
    return BYTES_PER_RANK * sum(len(each.held) for each in set(tilings))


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
    return _branch(box, placement, parts)


def _pruned(tiling: Tiling, ranks: frozenset[int]) -> Tiling | None:
    if tiling.held.keys() <= ranks:
        return tiling
    parts = [kept for part in tiling.parts if (kept := _pruned(part, ranks))]
    if not parts or (tiling.placement != Replicate() and len(parts) < len(tiling.parts)):
        return None
    return _branch(tiling.box, tiling.placement, parts)


def _branch(box: Box, placement: Placement | None, parts: Sequence[Tiling]) -> Tiling:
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
