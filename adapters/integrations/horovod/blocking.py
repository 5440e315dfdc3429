"""Horovod's blocking collectives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import differentiable, session, submitting
from .compression import Compression
from .process_sets import ProcessSet, global_process_set
from .reduction import Average, Reduction
from .requests import Tensors


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """The average over the ranks, unless `op` says otherwise."""
    options = (average, name, compression, op, prescale_factor, postscale_factor, process_set)
    return grouped_allreduce([tensor], *options)[0]


def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    return grouped_allreduce_([tensor], average, name, op, prescale_factor, postscale_factor, process_set)[0]


def grouped_allreduce(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _compressed(compression, tensors, lambda sent: differentiable.allreduce(sent, name, reduction, process_set))


def grouped_allreduce_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return list(submitting.allreduce(tensors, name, reduction, process_set, in_place=True).wait())


def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """The ranks' tensors, concatenated along the first dimension, in which they may differ."""
    return differentiable.allgather([tensor], name, process_set)[0]


def grouped_allgather(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[torch.Tensor, ...]:
    return tuple(differentiable.allgather(tensors, name, process_set))


def broadcast(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """`root_rank` is a rank of the job, not a position in the process set."""
    return differentiable.broadcast(tensor, root_rank, name, process_set)[0]


def broadcast_(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    submitting.broadcast(tensor, root_rank, name, process_set, in_place=True).wait()
    return tensor


def alltoall(
    tensor: torch.Tensor, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Send `splits[i]` rows to member i, or equal shares. With `splits`, it also returns the counts received."""
    output, received_splits = differentiable.alltoall(tensor, splits, name, process_set)
    return output if splits is None else (output, received_splits)


def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """This rank's rows of the reduction. If they do not divide evenly, the first ranks get one more each."""
    return grouped_reducescatter([tensor], name, compression, op, process_set, prescale_factor, postscale_factor)[0]


def grouped_reducescatter(
    tensors: Tensors,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    reduction = Reduction.read(op, None, prescale_factor, postscale_factor)
    return _compressed(
        compression, tensors, lambda sent: differentiable.reducescatter(sent, name, reduction, process_set)
    )


def barrier(process_set: ProcessSet = global_process_set) -> None:
    submitting.barrier(process_set).wait()


def join(device: int = -1) -> int:
    """Contribute zeros to the other ranks' allreduces until all have joined. Returns the rank that joined last.

    The zeros for GPU tensors are made on this rank's current device, whatever `device` is.
    """
    return session.require().join()


def _compressed(compression: Any, tensors: Tensors, reduce: Callable[[Tensors], Tensors]) -> list[torch.Tensor]:
    pairs = [compression.compress(tensor) for tensor in tensors]
    reduced = reduce([tensor for tensor, _ in pairs])
    return [compression.decompress(tensor, ctx) for tensor, (_, ctx) in zip(reduced, pairs, strict=True)]
