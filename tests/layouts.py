"""What a layout means, worked out by plain torch in one process."""

import numpy as np
import torch

from rankgroup import Layout, Partial, Replicate, Shard

from .oracle import sample

FSDP_RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")  # torch 2.6 shards a model there, but fails in forward

WORLD, MESH = [0, 1, 2, 3], [[0, 1], [2, 3]]
ROWS, COLUMNS = Layout([0, 1], Shard(0)), Layout([1, 2, 3], Shard(1))

MOVES = [
    (ROWS, COLUMNS),
    (Layout([2, 0], Shard(-1)), Layout([3, 1], Replicate())),
    (Layout(MESH, [Replicate(), Shard(0)]), Layout(WORLD, Shard(0))),
    (Layout(WORLD, Shard(1)), Layout([[3, 1], [2, 0]], [Shard(0), Shard(0)])),
    (Layout(MESH, [Partial(), Shard(1)]), Layout([[[0], [3]]], [Shard(1), Shard(0, [7, 0]), Replicate()])),
    (Layout(MESH, [Shard(0), Partial()]), Layout([2, 1], Shard(1))),
    (Layout([3, 1, 2], Partial()), Layout([1, 2, 3], Replicate())),
    (Layout([1], Replicate()), Layout([3, 0, 1], Replicate())),
    (Layout([0, 3], Replicate()), Layout([0, 3], Shard(0))),
    (Layout([2], Shard(0)), Layout([2], Shard(1))),
]


def pieces(tensor, layout, placements=None, rng=None):
    """Each rank's piece. With `rng`, shards are cut at random, and differently in each replica."""

    def cut(part, ranks, placements):
        if not placements:
            return {int(ranks): part}
        placement, count = placements[0], len(ranks)
        if isinstance(placement, Partial):
            others = [sample(int(np.sum(ranks)) + n, part.shape, part.dtype) for n in range(count - 1)]
            shares = [part - sum(others), *others]
        elif isinstance(placement, Replicate) or part.ndim == 0:
            shares = [part] * count
        elif placement.sizes:
            shares = part.split(placement.sizes, placement.dim)
        elif rng:
            ends = sorted(rng.randint(0, part.shape[placement.dim]) for _ in range(count - 1))
            shares = part.tensor_split(ends, placement.dim)
        else:
            shares = [*part.chunk(count, placement.dim), *[part.narrow(placement.dim, 0, 0)] * count]
        rows = zip(shares, ranks, strict=False)
        return {rank: piece for share, row in rows for rank, piece in cut(share, row, placements[1:]).items()}

    return cut(tensor, np.reshape(layout.ranks, layout.shape), placements or layout.placements)


def without_partial(placements):
    return [Replicate() if isinstance(each, Partial) else each for each in placements]


def numbered(shape):
    return torch.arange(int(np.prod(shape))).view(shape)
