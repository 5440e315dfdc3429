"""A DTensor's mesh and placements, as a grid and placements of our own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._cache import cached
from .._collectives import tensors
from .._values.placements import Grid, Partial, Placement, Placements, Replicate, Shard, show
from ..torch import arguments, dtensor
from .tiling import Shape, Sharding, addends, from_whole, shape_of


def local_tensor(tensor: torch.Tensor, *, is_tracked: bool) -> torch.Tensor:
    """A DTensor's local piece, or any other tensor itself. It is outside autograd unless `is_tracked`."""
    if dtensor.is_dtensor(tensor):
        tensor = dtensor.local_tensor(tensor, is_tracked=is_tracked)
    return tensors.tracked_or_plain(tensor) if is_tracked else tensors.plain(tensor)


def from_torch(given: object) -> Placement | None:
    """Our placement for one of torch's, or None if there is none."""
    match arguments.read_placement(given):
        case "shard", dim:
            return Shard(dim)
        case "replicate", _:
            return Replicate()
        case "partial", "sum":
            return Partial()
    return None


def sharding_of(tensor: Any) -> Sharding:
    ranks = arguments.unwrap_mesh(tensor.device_mesh)
    grid = Grid(tuple(ranks.flatten().tolist()), tuple(ranks.shape))
    factors = [dtensor.split_factor(each) or 1 for each in tensor.placements]
    return in_cutting_order(grid, tuple(map(_read_placement, tensor.placements)), factors)


def in_cutting_order(grid: Grid, placements: Placements, split_factors: Sequence[int]) -> Sharding:
    """Turns strided shards, which FSDP2 uses for a dim that tensor parallelism has cut before it, into plain ones.

    A grid's axes cut a tensor from left to right. An axis's split factor is the number of parts that axes to its right
    cut before it, so it is an ordinary shard of a grid whose axes are in another order. Raises `ValueError`.
    """
    order: list[int] = []
    for axis in reversed(range(len(placements))):
        position, parts = 0, 1
        while parts < split_factors[axis] and position < len(order):
            if isinstance(placements[axis], Shard) and placements[order[position]] == placements[axis]:
                parts *= grid.shape[order[position]]
            position += 1
        if parts != split_factors[axis]:
            raise ValueError(
                f"a strided shard with split_factor={split_factors[axis]} that no later mesh axis accounts for gives "
                "a rank several separate slices; first .redistribute() this DTensor to Shard or Replicate"
            )
        order.insert(position, axis)
    ranks = np.reshape(grid.ranks, grid.shape).transpose(order)
    return Grid(tuple(ranks.ravel().tolist()), ranks.shape), tuple(placements[axis] for axis in order)


@cached(lambda own, layout, *_: 100 * len(own[0].ranks + (layout or own)[0].ranks))
def local_shape(own: Sharding, layout: Sharding | None, shape: Shape, local: Shape, me: int) -> Shape:
    """The shape that a DTensor's placements give its local tensor, where torch gives some empty ones the shape [0].

    Raises `ValueError` if the local tensor has other elements, or if the `layout` contradicts the placements.
    """
    tiling = from_whole(*own, shape)
    expected = shape_of(tiling.held[me]) if me in tiling.held else local
    if local != expected and not (0 in local and 0 in expected):
        raise ValueError(
            f"this DTensor of shape {list(shape)} has a local tensor of shape {list(local)}, where its "
            f"placements give {list(expected)}; pass its .to_local() with a Layout that says how it is cut"
        )
    if layout:
        given = from_whole(*layout, shape)
        if me not in tiling.held or any(
            tiling.held[rank] != given.held[rank] or addends(tiling, rank) != addends(given, rank)
            for rank in tiling.held.keys() & given.held.keys()
        ):
            raise ValueError(
                f"this DTensor lies on {own[0].nested()} as {show(own[1])}, "
                f"but the Layout says {layout[0].nested()} as {show(layout[1])}; "
                f"pass the plain group {list(layout[0].ranks)} instead of the Layout"
            )
    return expected


def _read_placement(given: Any) -> Placement:
    placement = from_torch(given) if dtensor.split_factor(given) is None else Shard(given.dim)
    if placement is None:
        raise TypeError(f"a DTensor placed as {given!r} is not supported; first .redistribute() it to Replicate")
    return placement
