"""redistribute, beside DTensor within a mesh and beside the usual workaround between groups."""

from collections.abc import Iterator

import torch

import rankgroup as rg
from rankgroup import Layout, Partial, Replicate, Shard

from . import bare
from .measuring import KIB, MIB, Action, Row, peak_memory, race, show_size

SAME_MESH = [(Shard(0), Shard(1)), (Shard(0), Replicate()), (Partial(), Replicate()), (Partial(), Shard(0))]
SAME_MESH += [(Replicate(), Shard(0))]


def rows() -> Iterator[Row]:
    if rg.backend() == "torch":
        for size in (16 * KIB, 16 * MIB):
            for before, after in SAME_MESH:
                work = f"`{before}` to `{after}`, {show_size(size)}"
                yield from race(work, *_within_a_mesh(_square(size), before, after))
    if rg.world_size() == 4:
        ours, workaround = _between_groups(_square(16 * MIB))
        yield from race(
            "rows on [0, 1] to columns on [1, 2, 3], 16 MiB", ours, {"gather, broadcast, slice": workaround}
        )
        whole = _square(256 * MIB)
        result = whole.nbytes // 3 if rg.rank() else 0
        extra = rg.all_reduce(peak_memory(_between_groups(whole)[0]) - result, "max")
        yield Row("memory: that move at 256 MiB, beyond the result", "16 MiB", extra, 16 * MIB)


def _square(size: int) -> torch.Tensor:
    side = round((size // 4) ** 0.5)
    return torch.ones(side, side)


def _within_a_mesh(whole: torch.Tensor, before: object, after: object) -> tuple[Action, dict[str, Action]]:
    from torch.distributed import tensor as theirs

    def translated(placement: object) -> list[object]:
        return [getattr(theirs, type(placement).__name__)(*[placement.dim] if isinstance(placement, Shard) else ())]

    piece = whole.chunk(rg.world_size())[rg.rank()].clone() if isinstance(before, Shard) else whole
    src, dst = Layout(None, before), Layout(None, after)
    mesh, wanted = theirs.init_device_mesh("cpu", (rg.world_size(),)), translated(after)
    spread = theirs.DTensor.from_local(piece, mesh, translated(before))
    return lambda: rg.redistribute(piece, src, dst), {"DTensor": lambda: spread.redistribute(mesh, wanted).to_local()}


def _between_groups(whole: torch.Tensor) -> tuple[Action, Action]:
    src, dst, calls = Layout([0, 1], Shard(0)), Layout([1, 2, 3], Shard(1)), bare.calls()
    piece = whole.chunk(2)[rg.rank()] if rg.rank() < 2 else None
    holders = bare.calls([0, 1]) if rg.rank() < 2 else None

    def workaround() -> object:
        everything = holders.all_gather(piece.view(-1)) if holders else torch.empty(whole.numel())
        calls.broadcast_(everything)
        return everything.view(whole.shape).chunk(3, 1)[rg.rank() - 1].contiguous() if rg.rank() else None

    return lambda: rg.redistribute(piece, src, dst), workaround
