"""What a layout means, worked out by plain torch in one process."""

import numpy as np
import torch

import rankgroup as rg

from .oracle import sample


def pieces(tensor, layout, placements=None, rng=None):
    """Each rank's piece. With `rng`, shards are cut at random, and differently in each replica."""

    def cut(part, ranks, placements):
        if not placements:
            return {int(ranks): part}
        placement, count = placements[0], len(ranks)
        if isinstance(placement, rg.Partial):
            others = [sample(int(np.sum(ranks)) + n, part.shape, part.dtype) for n in range(count - 1)]
            shares = [part - sum(others), *others]
        elif isinstance(placement, rg.Replicate) or part.ndim == 0:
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
    return [rg.Replicate() if isinstance(each, rg.Partial) else each for each in placements]


def numbered(shape):
    return torch.arange(int(np.prod(shape))).view(shape)
