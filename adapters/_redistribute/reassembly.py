"""Filling new tensors from pieces whose mesh is gone, and of which a rank may hold several."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._collectives.channel import Channel
from .._collectives.handshake import Handshake
from .._communicator.operation import CallContext, Operation
from .._transport.interface import EMPTY
from .._values.placements import Shard
from . import dtensors
from .pieces import refuse_partial
from .schedule import Route
from .tiling import Box, Shape, Tiling, from_whole, shape_of, volume
from .transfer import Transfer


class Piece(NamedTuple):
    box: Box
    tensor: torch.Tensor


class Holdings(NamedTuple):
    """What one rank has of a tensor, and what it wants."""

    held: Sequence[Box]
    wanted: Box | None


class PieceLostError(Exception):
    """Its argument is the tensor's position."""


class PieceReader:
    """For many DTensors, which share few meshes. A mesh is slow to read."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._boxes: dict[tuple[int, Any, Shape], Box | None] = {}

    def piece_of(self, dtensor: Any) -> Piece | None:
        """In the DTensor's own memory. None if this rank has no element of it."""
        if (key := (id(dtensor.device_mesh), dtensor.placements, dtensor.shape)) not in self._boxes:
            grid, placements = dtensors.sharding_of(dtensor)
            self._boxes[key] = from_whole(grid, refuse_partial(placements), tuple(dtensor.shape)).held.get(self._rank)
        if (box := self._boxes[key]) is None or not volume(box):
            return None
        return Piece(box, dtensors.local_tensor(dtensor, is_tracked=False).view(shape_of(box)))


class Reassembly(Operation):
    def __init__(
        self,
        wholes: Sequence[tuple[torch.dtype, Shape]],
        everyones: Sequence[Sequence[Holdings]],
        held: Sequence[Sequence[Piece]],
        targets: Sequence[Piece | None],
    ) -> None:
        """Each has an item for each tensor, and `everyones` has that for each rank. Raises `PieceLostError`."""
        routes, self._pieces, self._out = [], [], []
        for index, (dtype, shape) in enumerate(wholes):
            whole, holdings = tuple((0, size) for size in shape), [each[index] for each in everyones]
            wanted = Tiling(whole, {rank: each.wanted for rank, each in enumerate(holdings) if each.wanted is not None})
            taken: set[Box] = set()  # the boxes come from one tiling, so they are equal or disjoint
            # A tiling has one piece for each rank. So one route takes every rank's first, and another its second.
            for turn in range(max(len(each.held) for each in holdings)):
                offered = {each.held[turn]: rank for rank, each in enumerate(holdings) if turn < len(each.held)}
                if fresh := {rank: box for box, rank in offered.items() if box not in taken}:
                    taken.update(fresh.values())
                    parts = [Tiling(box, {rank: box}) for rank, box in fresh.items()]
                    routes.append(Route("cpu", dtype, Tiling(whole, fresh, Shard(0), parts), wanted))
                    self._pieces.append(held[index][turn].tensor if turn < len(held[index]) else EMPTY)
                    self._out.append(target.tensor if (target := targets[index]) else EMPTY)
            if sum(map(volume, taken)) < volume(whole):
                raise PieceLostError(index)
        self._routes = tuple(routes)

    def communicate(self, context: CallContext) -> None:
        Handshake(channel := Channel(context))
        Transfer(channel, self._routes, self._pieces).into(self._out)

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._out
