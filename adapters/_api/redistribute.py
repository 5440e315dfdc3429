"""`redistribute`."""

from typing import Any

import torch

from .._arguments import read_flag
from .._collectives import tensors
from .._errors import InvalidGroupError, name_the_call
from .._redistribute.dtensors import local_tensor
from .._redistribute.places import take_apart
from .._redistribute.redistribution import Redistribution
from .._transport.interface import CPU
from .._waiting import Timeout
from . import current
from .dispatch import CallBuilder
from .group import GroupLike
from .layout import Layout, side_of, side_on


def redistribute(
    value: Any,
    src: Layout | GroupLike,
    dst: Layout | GroupLike,
    *,
    grad: Any = None,
    out: Any = None,
    strict: bool = True,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """This rank's piece under `dst` of the tensors whose pieces under `src` the ranks pass.

    The ranks of both sides call it; those outside `src` pass None. Those outside `dst` get empty tensors,
    through which they run the same `backward()`. Each rank receives only the elements that it lacks. Pieces
    that do not fit together give every rank `MismatchError`.

    If `src` is a plain group, the value describes itself: a DTensor by its mesh and placements, and any other
    tensor is whole. The ranks' dicts are merged, and a plain leaf that several have comes from the first.

    With `out`, a nest on the destination ranks, the result is written into it, outside autograd, and every rank
    returns its `out`. `dst` may then be a plain group too. A shape that does not fit raises before anything is
    written, and so does a key that only one side has, unless `strict` is False.

    Gradients are those of one logical tensor, as with DTensor. `grad` gives the placements of the result's
    gradient where they are not `dst`'s: `Partial()` if each replica will compute only its share.

        redistribute(x, Layout([0, 1], Shard(0)), Layout([1, 2, 3], Shard(1)))    # rows to columns
        redistribute(trained, [0, 1], [2, 3], out=served)    # state dicts, or None where a rank has none
    """
    job = current.job()
    try:
        source, target = side_of(src, "src"), side_of(dst, "dst")
        group = job.resolve(tuple(sorted({*source.grid.ranks, *target.grid.ranks})), needs_declaration=False)
    except (TypeError, InvalidGroupError) as error:
        name_the_call(error, "redistribute")
        raise
    is_in_place = out is not None or not target.is_layout

    with CallBuilder("redistribute", group, timeout, async_op) as call:
        if not call.is_member:
            return call.skip(out if is_in_place else _emptied(value, source.is_layout))
        if grad is not None and is_in_place:
            raise ValueError("grad= needs a Layout as dst and no out=, which is written outside autograd")
        gradient = None if grad is None else side_on(target.grid, grad)
        strict = read_flag(strict, "strict")
        return call.run(Redistribution(value, source, target, gradient, out, job.rank, strict, call.allow_pickle))


def _emptied(value: Any, is_layout: bool) -> Any:
    """The result on a rank outside both layouts, which receives nothing."""
    if value is None:
        return torch.empty(0, device=CPU, requires_grad=torch.is_grad_enabled())
    nest = take_apart(value, is_layout=is_layout)
    return nest.rebuild(
        local_tensor(leaf, is_tracked=tensors.is_tracked(leaf)).reshape(-1)[:0].clone()
        if isinstance(leaf, torch.Tensor)
        else leaf
        for leaf in nest.leaves
    )
