"""Moving tensors that are not contiguous through a bounded amount of scratch memory.

Blocks are worked out from shapes alone, so all members cut alike whatever their strides.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch

from .._transport.buffers import Scratch
from . import tensors

_ALIGNMENT = 16  # the widest dtype

Index: TypeAlias = tuple[int | slice, ...]


class Block(NamedTuple):
    tensor: int
    where: Index
    nbytes: int


def batches(grids: Iterable[tuple[Sequence[int], int]], limit: int) -> Iterator[list[Block]]:
    """Blocks in row-major order, in batches of at most `limit` bytes, or else of one cell.

    Each grid is a tensor's leading dimensions, and the bytes of one cell: of what an index into all of those selects.
    """
    batch: list[Block] = []
    room = limit
    for tensor, (shape, cell) in enumerate(grids):
        for where, nbytes in _cut(shape, cell, limit):
            if batch and nbytes > room:
                yield batch
                batch, room = [], limit
            batch.append(Block(tensor, where, nbytes))
            room -= nbytes
    if batch:
        yield batch


def stand_ins(views: Sequence[torch.Tensor], scratch: Scratch) -> list[torch.Tensor]:
    """Each view that is dense, and in place of any other an uninitialised tensor like it, until the next call."""
    sizes = [0 if tensors.is_dense(view) else view.nbytes + -view.nbytes % _ALIGNMENT for view in views]
    if not any(sizes):
        return [*map(tensors.dense, views)]
    slots = scratch.take(sum(sizes)).split_with_sizes(sizes)
    return [
        slot[: view.nbytes].view(view.dtype).view(view.shape) if slot.nbytes else tensors.dense(view)
        for view, slot in zip(views, slots, strict=True)
    ]


def densified(views: Sequence[torch.Tensor], scratch: Scratch) -> list[torch.Tensor]:
    """`stand_ins` that hold the views' elements."""
    return [
        each if each is view else each.copy_(view) for each, view in zip(stand_ins(views, scratch), views, strict=True)
    ]


def _cut(shape: Sequence[int], cell: int, limit: int) -> Iterator[tuple[Index, int]]:
    total = cell * math.prod(shape)
    if total <= limit or not shape:
        yield (), total
    elif (row := total // shape[0]) <= limit:
        for start in range(0, shape[0], step := limit // row):
            yield (slice(start, start + step),), row * min(step, shape[0] - start)
    else:
        for first in range(shape[0]):
            yield from (((first, *where), nbytes) for where, nbytes in _cut(shape[1:], cell, limit))
