"""`redistribute`."""

from __future__ import annotations

from typing import Any

import torch

from .._communicator.identity import ResolvedGroup
from .._communicator.work import finished
from .._concurrency.waiting import Timeout
from .._errors.wording import name_the_call
from .._operations.redistribution import Redistribution
from .._runtime import current
from .._runtime.settings import Settings
from .._transport.interface import CPU
from .._values import tensors
from .._values.nest import Nest
from .._values.scalars import read_flag
from .dispatch import dispatch
from .layout import Layout, side_of, side_on


def redistribute(
    value: Any, src: Layout, dst: Layout, *, grad: Any = None, timeout: Timeout | None = None, async_op: bool = False
) -> Any:
    """This rank's piece under `dst` of the tensors whose pieces under `src` the ranks pass.

    The ranks of both layouts call it; those outside `src` pass None. Those outside `dst` get empty tensors,
    through which they run the same `backward()`. Each rank receives only the elements that it lacks. Pieces
    that do not fit together give every rank `MismatchError`.

    Gradients are those of one logical tensor, as with DTensor. `grad` gives the placements of the result's
    gradient where they are not `dst`'s: `Partial()` if each replica will compute only its share.

        redistribute(x, Layout([0, 1], Shard(0)), Layout([1, 2, 3], Shard(1)))    # rows to columns
    """
    try:
        source, target = side_of(src, "src"), side_of(dst, "dst")
    except TypeError as error:
        name_the_call(error, "redistribute")
        raise
    members = sorted({*src.ranks, *dst.ranks})

    def build(group: ResolvedGroup, op: str, root: int, settings: Settings) -> Redistribution:
        gradient = None if grad is None else side_on(target.grid, grad)
        return Redistribution(value, source, target, gradient, rank, allow_pickle=settings.allow_pickle)

    rank = current.job().rank
    result = dispatch("redistribute", build, members, timeout, async_op, needs_declaration=False)
    if rank in members:
        return result
    return finished(_emptied(value)) if read_flag(async_op, "async_op") else _emptied(value)


def _emptied(value: Any) -> Any:
    """The result on a rank outside both layouts, which receives nothing."""
    if value is None:
        return torch.empty(0, device=CPU, requires_grad=torch.is_grad_enabled())
    nest = Nest(value)
    return nest.rebuild(
        tensors.tracked_or_plain(leaf).reshape(-1)[:0].clone() if isinstance(leaf, torch.Tensor) else leaf
        for leaf in nest.leaves
    )
