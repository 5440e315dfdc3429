"""The backward of each operation. Each is made of differentiable calls, so it can be differentiated again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeAlias

import torch

from .._layouts.schedule import Route
from .._operations.arithmetic import working_dtype
from .._operations.moves import AllToAll, Broadcast, Gather, Move
from .._operations.operation import Operation
from .._operations.redistribution import Redistribution
from .._operations.reductions import Reduce, ReduceScatter
from .._operations.relocation import Relocation

Tensors: TypeAlias = Sequence[torch.Tensor]
ByInput: TypeAlias = Mapping[int, torch.Tensor]


class Peers(Protocol):
    ranks: tuple[int, ...]
    me: int

    def run(self, task: Operation) -> Any: ...


Rule: TypeAlias = Callable[[Peers, Tensors, Tensors], ByInput]
"""From the outputs' gradients, and the inputs if `needs_inputs`, to the inputs' gradients where not zero."""


def needs_inputs(task: Operation) -> bool:
    return isinstance(task, Reduce | ReduceScatter) and task.op not in ("sum", "mean")


def rule_of(task: Operation) -> Rule:
    match task:
        case Reduce(root=None):
            return partial(_all_reduce, task.op, task.tracked, task.deterministic)
        case Reduce():
            return partial(_refuse, "reduce")
        case ReduceScatter():
            return partial(_reduce_scatter, task.op, task.tracked, task.dim)
        case Gather(root=int()):
            return partial(_refuse, "gather")
        case Broadcast():
            return partial(_broadcast, task.sends_tracked)
        case Move():
            return partial(_return_to_senders, task.tracked_from, task.first_input_for)
        case Redistribution():
            return partial(_relocate, task.tracked if task.is_source else (), task.back, task.there)
    assert isinstance(task, Relocation)
    return partial(_relocate, range(len(task.inputs)), task.back, task.there)


def _refuse(name: str, peers: Peers, gradients: Tensors, inputs: Tensors) -> ByInput:
    raise RuntimeError(
        f"backward cannot pass through {name}, since only dst has a result to start from. "
        f"Use all_{name}, or detach the input."
    )


def _all_reduce(
    op: str, tracked: Sequence[int], deterministic: bool, peers: Peers, gradients: Tensors, inputs: Tensors
) -> ByInput:
    totals = _reduced(peers, gradients, "mean" if op == "mean" else "sum", deterministic=deterministic)
    return _weighted(peers, op, tracked, totals, inputs)


def _reduce_scatter(
    op: str, tracked: Sequence[int], dim: int, peers: Peers, gradients: Tensors, inputs: Tensors
) -> ByInput:
    totals = [torch.cat(parts, dim) if parts[0].ndim else _sum(parts) for parts in _gathered(peers, gradients)]
    return _weighted(
        peers, op, tracked, [each / len(peers.ranks) for each in totals] if op == "mean" else totals, inputs
    )


def _weighted(peers: Peers, op: str, tracked: Sequence[int], totals: Tensors, inputs: Tensors) -> ByInput:
    """From the gradient of the reduction, to that of this member's part in it."""
    if op in ("sum", "mean"):
        return dict(zip(tracked, totals, strict=True))
    weights = (_products_of_others if op == "prod" else partial(_shares, op))(peers, [inputs[i] for i in tracked])
    return {i: (total * weight).to(total.dtype) for i, total, weight in zip(tracked, totals, weights, strict=True)}


def _shares(op: str, peers: Peers, inputs: Tensors) -> Tensors:
    """The members that tie for the extreme share it equally, as in `torch.amax`."""
    extremes = _reduced(peers, [each.detach() for each in inputs], op)
    holds = [(each == extreme).to(working_dtype(each.dtype)) for each, extreme in zip(inputs, extremes, strict=True)]
    return [mine / count for mine, count in zip(holds, _reduced(peers, holds, "sum"), strict=True)]


def _products_of_others(peers: Peers, inputs: Tensors) -> Tensors:
    """Not the product divided by this member's factor, which may be zero."""

    def product(factors: Tensors) -> torch.Tensor:
        # The own factor stays in the graph, as a one, so that every member's second backward meets the gather.
        stack = torch.stack(list(factors)).to(working_dtype(factors[0].dtype))
        return stack.index_fill(0, torch.tensor([peers.me], device=stack.device), 1).prod(0).conj()

    return [product(factors) for factors in _gathered(peers, inputs)]


def _broadcast(is_root: bool, peers: Peers, gradients: Tensors, inputs: Tensors) -> ByInput:
    totals = _reduced(peers, [*map(_summable, gradients)], "sum")
    return {index: totals[index].to(each.dtype) for index, each in enumerate(gradients)} if is_root else {}


def _return_to_senders(
    counts: Sequence[int], first_inputs: Sequence[int], peers: Peers, gradients: Tensors, inputs: Tensors
) -> ByInput:
    remaining = iter(gradients)
    returned = peers.run(AllToAll([list(islice(remaining, n)) for n in counts], peers.ranks, allow_pickle=False))
    addends: dict[int, list[torch.Tensor]] = {}
    for first, from_one_member in zip(first_inputs, returned, strict=True):
        for index, gradient in enumerate(from_one_member, first):
            addends.setdefault(index, []).append(gradient)
    return {index: _sum(parts) for index, parts in addends.items()}


def _relocate(
    wanted: Sequence[int],
    there: tuple[Route, ...],
    back: tuple[Route, ...],
    peers: Peers,
    gradients: Tensors,
    inputs: Tensors,
) -> ByInput:
    return dict(zip(wanted, peers.run(Relocation(gradients, there, back)), strict=False))


def _reduced(peers: Peers, values: Tensors, op: str, *, deterministic: bool = False) -> Tensors:
    result: Tensors = peers.run(Reduce(list(values), op, None, deterministic=deterministic))
    return result


def _gathered(peers: Peers, values: Tensors) -> Sequence[tuple[torch.Tensor, ...]]:
    """For each of the values, every member's."""
    return list(zip(*peers.run(Gather(list(values), peers.ranks, None, None, allow_pickle=False)), strict=True))


def _sum(parts: Tensors) -> torch.Tensor:
    first, *rest = map(_summable, parts)
    return sum(rest, first.to(working_dtype(first.dtype))).to(parts[0].dtype)


def _summable(gradient: torch.Tensor) -> torch.Tensor:
    """float8 moves, but has no arithmetic."""
    return gradient.float() if gradient.itemsize == 1 else gradient
