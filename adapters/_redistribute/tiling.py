"""Which part of one tensor each rank holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from .._arguments import check_dim
from .._values.placements import Grid, Partial, Placement, Placements, Replicate, Shard, lengths

Shape = tuple[int, ...]

Box = tuple[tuple[int, int], ...]
"""A rectangular part of a tensor: a start and a stop in each dimension."""

Sharding = tuple[Grid, Placements]


@dataclass(frozen=True, eq=False)
class Tiling:
    """A tree with a level for each axis of the grid, and a rank at each leaf. A destination needs only the root."""

    box: Box
    held: Mapping[int, Box]  # the box of each rank in this subtree
    placement: Placement | None = None
    parts: Sequence[Tiling] = ()


def from_pieces(grid: Grid, placements: Placements, shapes: tuple[Shape, ...]) -> Tiling:
    """`shapes` has each rank's piece's shape, in grid order. Raises `ValueError` if the pieces do not fit together."""
    if len(set(map(len, shapes))) > 1:
        raise ValueError("the pieces differ in their number of dimensions")
    by_rank = dict(zip(grid.ranks, shapes, strict=True))
    placements = normalized(placements, shapes[0])

    def extent(part: Grid) -> Shape:
        if not part.shape:
            return by_rank[part.ranks[0]]
        return _joined([extent(row) for row in part.rows()], placements[-len(part.shape)])

    def measure(shard: Shard, part: Grid, box: Box) -> Sequence[int]:
        return [extent(row)[shard.dim] for row in part.rows()]

    return _tile(grid, placements, tuple((0, size) for size in extent(grid)), measure)


def from_whole(grid: Grid, placements: Placements, shape: Shape) -> Tiling:
    """The tiling of a tensor of this shape. Raises `ValueError` if the placements do not fit it."""

    def measure(shard: Shard, part: Grid, box: Box) -> Sequence[int]:
        return lengths(shard, shape_of(box)[shard.dim], part.shape[0])

    return _tile(grid, normalized(placements, shape), tuple((0, size) for size in shape), measure)


def within(tiling: Tiling, ranks: set[int]) -> Tiling | None:
    """The tiling without the replicas that need other ranks than these. None if that leaves no replica."""
    if tiling.held.keys() <= ranks:
        return tiling
    parts = [kept for part in tiling.parts if (kept := within(part, ranks))]
    if not parts or (tiling.placement != Replicate() and len(parts) < len(tiling.parts)):
        return None
    return _branch(tiling.box, tiling.placement, parts)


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
    """Roughly the bytes that they hold, for bounding caches. The tensors of a model share a few."""
    return 1000 * sum(len(each.held) for each in set(tilings))


def normalized(placements: Placements, shape: Shape) -> Placements:
    """The placements with non-negative dims. A 0-d tensor cannot be sharded, so its `Shard` becomes `Replicate`."""

    def normal(shard: Shard) -> Placement:
        if not shape:
            return Replicate()
        check_dim(shard.dim, shape)
        return Shard(shard.dim % len(shape), shard.sizes)

    return tuple(normal(each) if isinstance(each, Shard) else each for each in placements)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(one: Box, other: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return common if all(start < stop for start, stop in common) else None


def _narrowed(box: Box, dim: int, offset: int, length: int) -> Box:
    start = box[dim][0] + offset
    return (*box[:dim], (start, start + length), *box[dim + 1 :])


def slices(box: Box, within: Box) -> tuple[slice, ...]:
    """The slices that select `box` from a tensor that holds the box `within`."""
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, within, strict=True))


def split(box: Box, most: int) -> Iterator[Box]:
    """Split a box into parts of at most `most` elements, cutting the outer dimensions first."""
    if volume(box) <= most:
        yield box
        return
    dim, extent = next((dim, extent) for dim, extent in enumerate(shape_of(box)) if extent > 1)
    step = max(most // (volume(box) // extent), 1)
    for offset in range(0, extent, step):
        yield from split(_narrowed(box, dim, offset, min(step, extent - offset)), most)


def _tile(grid: Grid, placements: Placements, box: Box, measure: Callable[[Shard, Grid, Box], Sequence[int]]) -> Tiling:
    if not placements:
        return Tiling(box, {grid.ranks[0]: box})
    placement = placements[0]
    shares = [box] * grid.shape[0]
    if isinstance(placement, Shard):
        sizes = measure(placement, grid, box)
        shares = [_narrowed(box, placement.dim, end - n, n) for end, n in zip(accumulate(sizes), sizes, strict=True)]
    parts = [_tile(row, placements[1:], share, measure) for row, share in zip(grid.rows(), shares, strict=True)]
    return _branch(box, placement, parts)


def _branch(box: Box, placement: Placement | None, parts: Sequence[Tiling]) -> Tiling:
    return Tiling(box, {rank: held for part in parts for rank, held in part.held.items()}, placement, parts)


def _joined(shapes: Sequence[Shape], placement: Placement) -> Shape:
    if not isinstance(placement, Shard):
        if len(set(shapes)) > 1:
            raise ValueError(f"the pieces of {placement} differ in shape")
        return shapes[0]
    dim = placement.dim
    sizes = tuple(shape[dim] for shape in shapes)
    if len({(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the pieces of {placement} differ in another dim than {dim}")
    if placement.sizes not in (None, sizes):
        raise ValueError(f"the pieces of {placement} have the sizes {list(sizes)}")
    return (*shapes[0][:dim], sum(sizes), *shapes[0][dim + 1 :])
