"""Rectangular parts of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]

Box: TypeAlias = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension."""


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(one: Box, other: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return common if all(start < stop for start, stop in common) else None


def narrowed(box: Box, dim: int, offset: int, length: int) -> Box:
    start = box[dim][0] + offset
    return (*box[:dim], (start, start + length), *box[dim + 1 :])


def index(box: Box, within: Box) -> tuple[slice, ...]:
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
        yield from split(narrowed(box, dim, offset, min(step, extent - offset)), most)
