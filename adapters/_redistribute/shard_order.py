"""Strided shards, which FSDP2 uses for a dim that tensor parallelism has cut before it.

A grid's axes cut a tensor from left to right. A strided shard cuts later than its position says, so it is an ordinary
shard of a grid whose axes are in another order.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._values.placements import Grid, Placements, Shard


def in_cutting_order(grid: Grid, placements: Placements, split_factors: Sequence[int]) -> tuple[Grid, Placements]:
    """An axis's split factor is the number of parts that axes to its right cut before it. Raises `ValueError`."""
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
