"""The backward of each operation. Each is made of differentiable calls, so it can be differentiated again."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeAlias

import torch

from .._collectives.arithmetic import working_dtype
from .._communicator.operation import Operation
from .._redistribute.redistribution import Redistribution
from .._redistribute.schedule import Route
from .._redistribute.transfer import ShardTransfer
from .._values.move import AllToAllValues, BroadcastValue, GatherValues, MoveValues
from .._values.reduce import ReduceScatterValue, ReduceValue

Tensors: TypeAlias = Sequence[torch.Tensor]
ByInput: TypeAlias = Mapping[int, torch.Tensor]


class Peers(Protocol):
    """The members of the forward call, as its backward uses them."""

    size: int
    position: int

    def run(self, operation: Operation) -> Any: ...


Rule: TypeAlias = Callable[[Peers, Tensors, Tensors], ByInput]
"""Takes the outputs' gradients, and the inputs if `needs_inputs`. Returns the inputs' gradients that are not zero."""


def needs_inputs(operation: Operation) -> bool:
    return isinstance(operation, ReduceValue | ReduceScatterValue) and operation.op not in ("sum", "mean")


def rule_of(operation: Operation, group_size: int) -> Rule:
    match operation:
        case ReduceValue(root=None):
            return partial(_all_reduce, operation.op, operation.tracked, operation.deterministic)
        case ReduceValue():
            return partial(_refuse, "reduce")
        case ReduceScatterValue():
            return partial(_reduce_scatter, operation.op, operation.tracked, operation.dim)
        case GatherValues(root=int()):
            return partial(_refuse, "gather")
        case BroadcastValue():
            return partial(_broadcast, operation.sends_tracked)
        case MoveValues():
            return partial(
                _return_to_senders, operation.outputs_by_member(group_size), operation.first_input_by_member(group_size)
            )
        case Redistribution():
            return partial(
                _transfer_back, operation.tracked if operation.is_source else (), operation.back, operation.there
            )
    assert isinstance(operation, ShardTransfer)
    return partial(_transfer_back, range(len(operation.grad_inputs)), operation.back, operation.there)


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
    return _weighted(peers, op, tracked, [each / peers.size for each in totals] if op == "mean" else totals, inputs)


def _weighted(peers: Peers, op: str, tracked: Sequence[int], totals: Tensors, inputs: Tensors) -> ByInput:
    """Turn the gradients of the reduction's results into those of this member's inputs."""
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
    """Dividing the whole product by this member's factor would fail where that is zero."""

    def product(factors: Tensors) -> torch.Tensor:
        # Replace this member's factor by one instead of leaving it out, so that a second backward reaches the gather.
        stack = torch.stack(list(factors)).to(working_dtype(factors[0].dtype))
        own = torch.full((1,), peers.position, device=stack.device)
        return stack.index_fill(0, own, 1).prod(0).conj()

    return [product(factors) for factors in _gathered(peers, inputs)]


def _broadcast(is_root: bool, peers: Peers, gradients: Tensors, inputs: Tensors) -> ByInput:
    totals = _reduced(peers, [*map(_summable, gradients)], "sum")
    return {index: totals[index].to(each.dtype) for index, each in enumerate(gradients)} if is_root else {}


def _return_to_senders(
    counts: Sequence[int], first_inputs: Sequence[int], peers: Peers, gradients: Tensors, inputs: Tensors
) -> ByInput:
    remaining = iter(gradients)
    returned = peers.run(AllToAllValues([list(islice(remaining, n)) for n in counts], peers.size, allow_pickle=False))
    addends: dict[int, list[torch.Tensor]] = {}
    for first, from_one_member in zip(first_inputs, returned, strict=True):
        for index, gradient in enumerate(from_one_member, first):
            addends.setdefault(index, []).append(gradient)
    return {index: _sum(parts) for index, parts in addends.items()}


def _transfer_back(
    wanted: Sequence[int],
    there: tuple[Route, ...],
    back: tuple[Route, ...],
    peers: Peers,
    gradients: Tensors,
    inputs: Tensors,
) -> ByInput:
    return dict(zip(wanted, peers.run(ShardTransfer(gradients, there, back)), strict=False))


def _reduced(peers: Peers, values: Tensors, op: str, *, deterministic: bool = False) -> Tensors:
    result: Tensors = peers.run(ReduceValue(list(values), op, None, deterministic=deterministic))
    return result


def _gathered(peers: Peers, values: Tensors) -> Sequence[tuple[torch.Tensor, ...]]:
    """For each of the values, every member's."""
    return list(zip(*peers.run(GatherValues(list(values), None, None, allow_pickle=False)), strict=True))


def _sum(parts: Tensors) -> torch.Tensor:
    first, *rest = map(_summable, parts)
    return sum(rest, first.to(working_dtype(first.dtype))).to(parts[0].dtype)


def _summable(gradient: torch.Tensor) -> torch.Tensor:
    """Widen float8, which can be sent but has no arithmetic."""
    return gradient.float() if gradient.itemsize == 1 else gradient
