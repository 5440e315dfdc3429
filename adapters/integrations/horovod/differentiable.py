"""The blocking operations, with Horovod's gradients. Those of a gather and a broadcast are averaged, not summed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import submitting
from .process_sets import ProcessSet
from .reduction import Average, Reduction, Sum
from .requests import Tensors
from .submission import Submission

_AVERAGE = Reduction(Average)


def allreduce(tensors: Tensors, name: str | None, reduction: Reduction, process_set: ProcessSet) -> Tensors:
    submission = submitting.allreduce(tensors, name, reduction, process_set, in_place=False)
    return _attach(submission, tensors, lambda gradients: allreduce(gradients, _backward(name), reduction, process_set))


def allgather(tensors: Tensors, name: str | None, process_set: ProcessSet) -> Tensors:
    submission = submitting.allgather(tensors, name, process_set)
    shapes = [tensor.shape for tensor in tensors]

    def backward(gradients: Tensors) -> Tensors:
        lengths = torch.tensor([[shape[0] if shape else 1 for shape in shapes]])
        (everyones,) = allgather([lengths], _backward(name), process_set)
        starts = everyones[: process_set.rank()].sum(0).tolist()
        averages = allreduce(gradients, _backward(name), _AVERAGE, process_set)
        parts = zip(averages, starts, lengths[0].tolist(), shapes, strict=True)
        return [average.narrow(0, start, length).reshape(shape) for average, start, length, shape in parts]

    return _attach(submission, tensors, backward)


def broadcast(tensor: torch.Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensors:
    submission = submitting.broadcast(tensor, root_rank, name, process_set, in_place=False)

    def backward(gradients: Tensors) -> Tensors:
        (average,) = allreduce(gradients, _backward(name), _AVERAGE, process_set)
        is_root = list(process_set).index(root_rank) == process_set.rank()
        return [average if is_root else average * 0]

    return _attach(submission, [tensor], backward)


def alltoall(tensor: torch.Tensor, splits: Any, name: str | None, process_set: ProcessSet) -> Tensors:
    """Returns the rows, and how many came from each rank."""
    submission, rows = submitting.alltoall(tensor, splits, name, process_set), len(tensor)

    def backward(gradients: Tensors) -> Tensors:
        returned, _ = alltoall(gradients[0], received_splits, _backward(name), process_set)
        unsent = returned.new_zeros(rows - len(returned), *returned.shape[1:])
        return [torch.cat([returned, unsent]) if len(unsent) else returned]

    output, counts = _attach(submission, [tensor], backward)
    received_splits = counts.clone()  # the program may write to its own
    return output, counts


def reducescatter(tensors: Tensors, name: str | None, reduction: Reduction, process_set: ProcessSet) -> Tensors:
    submission = submitting.reducescatter(tensors, name, reduction, process_set)

    def backward(gradients: Tensors) -> Tensors:
        factor = reduction.prescale * reduction.postscale * (len([*process_set]) if reduction.op == Sum else 1)
        return allgather([gradient * factor for gradient in gradients], _backward(name), process_set)

    return _attach(submission, tensors, backward)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, submission: Submission, backward: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.rule = backward
        return tuple(output.detach() for output in submission.wait())  # a view could not be modified in place

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.rule(gradients)


def _attach(submission: Submission, inputs: Tensors, backward: Callable[[Tensors], Tensors]) -> Tensors:
    """Wait for the results, and make them part of the autograd graph."""
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    node: Any = _Node
    outputs: Tensors = node.apply(submission, backward, *inputs) if is_recorded else submission.wait()
    return outputs


def _backward(name: str | None) -> str | None:
    return name and f"{name}.grad"
