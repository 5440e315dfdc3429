"""A DTensor's mesh and placements, as a grid and placements of our own."""

from __future__ import annotations

from typing import Any

import torch

from .._cache import cached
from .._collectives import tensors
from .._values.placements import Grid, Partial, Placement, Placements, Replicate, Shard, show
from ..torch import arguments, dtensor
from . import boxes, tiling
from .boxes import Shape
from .shard_order import in_cutting_order

Spread = tuple[Grid, Placements]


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


class Spreads:
    """Reads the DTensors of one value. They share few meshes, and a mesh is slow to read."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, Any], Spread] = {}

    def of(self, tensor: Any) -> Spread:
        key = (id(tensor.device_mesh), tensor.placements)
        if key not in self._known:
            ranks = arguments.unwrap_mesh(tensor.device_mesh)
            grid = Grid(tuple(ranks.flatten().tolist()), tuple(ranks.shape))
            factors = [dtensor.split_factor(each) or 1 for each in tensor.placements]
            self._known[key] = in_cutting_order(grid, tuple(map(_read_placement, tensor.placements)), factors)
        return self._known[key]


def fitted(piece: torch.Tensor, spread: Spread, shape: Shape, me: int) -> torch.Tensor:
    """The local piece, in the shape that the placements give it. Raises `ValueError` if it has other elements."""
    box = tiling.from_whole(*spread, shape).held.get(me)
    if box is None or piece.shape == (expected := boxes.shape_of(box)):
        return piece
    if piece.numel() or boxes.volume(box):
        raise ValueError(
            f"this DTensor of shape {list(shape)} has a local tensor of shape {list(piece.shape)}, where its "
            f"placements give {list(expected)}; pass its .to_local() with a Layout that says how it is cut"
        )
    return piece.view(expected)  # torch gives some empty shards the shape [0]


@cached(lambda own, given, *_: 100 * (len(own[0].ranks) + len(given[0].ranks)))
def agrees(own: Spread, given: Spread, shape: Shape, me: int) -> bool:
    """Whether two spreads of a tensor mean the same to the ranks that are in both, which must include this one."""
    first, second = (tiling.from_whole(*each, shape) for each in (own, given))
    return me in first.held and all(
        first.held[rank] == second.held[rank] and tiling.addends(first, rank) == tiling.addends(second, rank)
        for rank in first.held.keys() & second.held.keys()
    )


def describe(spread: Spread) -> str:
    return f"{spread[0].nested()} as {show(spread[1])}"


def _read_placement(given: Any) -> Placement:
    placement = from_torch(given) if dtensor.split_factor(given) is None else Shard(given.dim)
    if placement is None:
        raise TypeError(f"a DTensor placed as {given!r} is not supported; first .redistribute() it to Replicate")
    return placement
