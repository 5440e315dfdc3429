"""From the arguments of each Horovod operation to a submitted request. The result is always a list of tensors."""

from __future__ import annotations

from typing import Any

import torch

from ..._collectives.arguments import read_root
from ..._communicator.ranks import read_rank
from . import requests
from .process_sets import ProcessSet
from .reduction import Reduction
from .requests import Tensors
from .session import submit
from .submission import Submission


def allreduce(
    tensors: Tensors, name: str | None, reduction: Reduction, process_set: ProcessSet, *, in_place: bool
) -> Submission:
    return submit("allreduce", name, process_set, lambda _: requests.Allreduce(tensors, reduction, in_place=in_place))


def sparse_allreduce(
    tensor: torch.Tensor, name: str | None, reduction: Reduction, process_set: ProcessSet
) -> Submission:
    return submit("allreduce", name, process_set, lambda _: requests.SparseAllreduce(tensor, reduction))


def gradients(
    tensors: Tensors, name: str, reduction: Reduction, process_set: ProcessSet, *, is_late: bool
) -> Submission:
    """Dense ones, which are reduced in place, or a single sparse one."""

    def build(_: object) -> requests.Request:
        request: requests.Request
        if tensors[0].is_sparse:
            request = requests.SparseAllreduce(tensors[0], Reduction(reduction.op))
        else:
            request = requests.Allreduce(tensors, reduction, in_place=True)
        request.is_late = is_late
        return request

    return submit("allreduce", name, process_set, build)


def allgather(tensors: Tensors, name: str | None, process_set: ProcessSet) -> Submission:
    return submit("allgather", name, process_set, lambda _: requests.Allgather(tensors))


def broadcast(
    tensor: torch.Tensor, root_rank: int, name: str | None, process_set: ProcessSet, *, in_place: bool
) -> Submission:
    def build(ranks: tuple[int, ...]) -> requests.Request:
        return requests.BroadcastTensor(tensor, _root(root_rank, ranks), in_place=in_place)

    return submit("broadcast", name, process_set, build)


def alltoall(tensor: torch.Tensor, splits: Any, name: str | None, process_set: ProcessSet) -> Submission:
    return submit("alltoall", name, process_set, lambda ranks: requests.Alltoall(tensor, splits, len(ranks)))


def reducescatter(tensors: Tensors, name: str | None, reduction: Reduction, process_set: ProcessSet) -> Submission:
    return submit("reducescatter", name, process_set, lambda _: requests.Reducescatter(tensors, reduction))


def broadcast_object(value: Any, root_rank: int, name: str, process_set: ProcessSet, *, pickles: bool) -> Submission:
    def build(ranks: tuple[int, ...]) -> requests.Request:
        return requests.BroadcastObject(value, _root(root_rank, ranks), pickles=pickles)

    return submit("broadcast_object", name, process_set, build)


def allgather_object(value: Any, name: str, process_set: ProcessSet) -> Submission:
    return submit("allgather_object", name, process_set, lambda _: requests.AllgatherObject(value))


def barrier(process_set: ProcessSet) -> Submission:
    return submit("barrier", "barrier", process_set, lambda _: requests.Barrier())


def _root(root_rank: Any, ranks: tuple[int, ...]) -> int:
    return ranks[read_root(read_rank(root_rank, "root_rank"), "root_rank", ranks)]
