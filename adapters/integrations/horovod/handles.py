"""Horovod's async collectives, which return a handle for `poll` and `synchronize`. They are not differentiable."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from . import session, submitting
from .process_sets import ProcessSet, global_process_set
from .reduction import Average, Reduction
from .requests import Tensors
from .submission import Submission


def poll(handle: int) -> bool:
    """Whether `synchronize` would return or raise at once."""
    if (found := session.require().handles.get(handle)) is None:
        raise ValueError(f"hvd.poll: there is no handle {handle!r}, or it has been synchronized")
    return found.submission.future.is_done


def synchronize(handle: int) -> Any:
    """Wait for the operation, and return its result. For a handle that is unknown or used up, return None."""
    handles = session.require().handles
    if (found := handles.get(handle)) is None:
        return None
    try:
        return found.unpack(found.submission.wait())
    finally:
        if found.submission.future.is_done:  # after an interrupt, the program can wait again
            handles.pop(handle, None)


def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _one(submitting.allreduce([tensor], name, reduction, process_set, in_place=False))


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _one(submitting.allreduce([tensor], name, reduction, process_set, in_place=True))


def grouped_allreduce_async(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _all(submitting.allreduce(tensors, name, reduction, process_set, in_place=False))


def grouped_allreduce_async_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    reduction = Reduction.read(op, average, prescale_factor, postscale_factor)
    return _all(submitting.allreduce(tensors, name, reduction, process_set, in_place=True))


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """In place of a handle, it returns a function that waits for the result."""
    submission = submitting.sparse_allreduce(tensor, name, Reduction.read(op), process_set).start()
    return lambda: submission.wait()[0]


def allgather_async(tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set) -> int:
    return _one(submitting.allgather([tensor], name, process_set))


def grouped_allgather_async(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _all(submitting.allgather(tensors, name, process_set))


def broadcast_async(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _one(submitting.broadcast(tensor, root_rank, name, process_set, in_place=False))


def broadcast_async_(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _one(submitting.broadcast(tensor, root_rank, name, process_set, in_place=True))


def alltoall_async(
    tensor: torch.Tensor, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Its result is always the rows and the counts received."""
    return _all(submitting.alltoall(tensor, splits, name, process_set))


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    reduction = Reduction.read(op, None, prescale_factor, postscale_factor)
    return _one(submitting.reducescatter([tensor], name, reduction, process_set))


def grouped_reducescatter_async(
    tensors: Tensors,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    reduction = Reduction.read(op, None, prescale_factor, postscale_factor)
    return _all(submitting.reducescatter(tensors, name, reduction, process_set))


def _one(submission: Submission) -> int:
    return session.require().new_handle(submission, itemgetter(0))


def _all(submission: Submission) -> int:
    return session.require().new_handle(submission, tuple)
