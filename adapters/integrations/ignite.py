"""`ignite.distributed` on rankgroup."""

from __future__ import annotations

from numbers import Number
from typing import Any

import torch
from ignite.distributed import utils
from ignite.distributed.comp_models.base import ComputationModel

from .. import Group, all_gather, all_reduce, all_reduce_, as_process_group, barrier, broadcast_
from .._api import current, lifecycle
from .._api.group import ranks_of

__all__ = ["install"]

_LOGICAL = {"AND": "min", "OR": "max"}


def install() -> None:
    """Make `ignite.distributed` use rankgroup, in place of `idist.initialize`. Every rank calls it.

    It calls `init` unless the program has. `idist.finalize()` calls `shutdown`.
    """
    lifecycle.init()
    if lifecycle.backend() == "mpi":
        as_process_group()  # the default group, over which `idist.auto_model` runs DistributedDataParallel
    _Model.installed = _Model()
    models = dict.fromkeys([_Model, *vars(utils)["registered_computation_models"]])
    vars(utils)["registered_computation_models"] = tuple(models)  # or `idist.sync` would pick a built-in one
    utils.sync()


class _Model(ComputationModel):
    name = "rankgroup"
    available_backends = ()
    installed: _Model | None = None

    def __init__(self) -> None:
        super().__init__()
        local_ranks = all_gather(lifecycle.local_rank())
        self._most_on_a_node: int = max(local_ranks) + 1
        self._nodes: int = local_ranks.count(0)
        self._own_node: int = local_ranks[: lifecycle.rank() + 1].count(lifecycle.local_rank()) - 1

    @staticmethod
    def create_from_context() -> _Model | None:
        return _Model.installed if lifecycle.is_initialized() else None

    @staticmethod
    def create_from_backend(backend: str, **kwargs: Any) -> ComputationModel:
        raise NotImplementedError("call rankgroup.integrations.ignite.install() instead")

    @staticmethod
    def spawn(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("start the ranks with torchrun, horovodrun or mpirun")

    def finalize(self) -> None:
        lifecycle.shutdown()

    def backend(self) -> str | None:
        """Ignite's name for the backend, which `auto_model` and `auto_optim` depend on."""
        on_torch = "nccl" if self.device().type == "cuda" else "gloo"
        return {"single": None, "torch": on_torch}.get(lifecycle.backend(), lifecycle.backend())

    def device(self) -> torch.device:
        return lifecycle.device()

    def get_rank(self) -> int:
        return lifecycle.rank()

    def get_world_size(self) -> int:
        return lifecycle.world_size()

    def get_local_rank(self) -> int:
        return lifecycle.local_rank()

    def get_nproc_per_node(self) -> int:
        return self._most_on_a_node

    _compute_nproc_per_node = get_nproc_per_node

    def get_nnodes(self) -> int:
        return self._nodes

    def get_node_rank(self) -> int:
        return self._own_node

    def barrier(self) -> None:
        barrier()

    def all_reduce(self, tensor: Any, op: str = "SUM", group: Any = None) -> Any:
        if isinstance(tensor, Number):  # an int on one rank may be a float on another
            return all_reduce(tensor, _read_op(op, isinstance(tensor, bool)), group=_sorted(group))
        return super().all_reduce(tensor, op, group)

    def _do_all_reduce(self, tensor: torch.Tensor, op: str = "SUM", group: Any = None) -> Any:
        is_bool = tensor.dtype is torch.bool  # in torch.distributed, the sum of bools is their OR
        return all_reduce_(tensor, _read_op("OR" if is_bool and op == "SUM" else op, is_bool), group=_sorted(group))

    def _do_all_gather(self, tensor: torch.Tensor, group: Any = None) -> Any:
        return tensor if self._rank_not_in_group(group) else all_gather(tensor.detach(), dim=0, group=_sorted(group))

    def _do_all_gather_object(self, tensor: Any, group: Any = None) -> Any:
        with torch.no_grad():
            return tensor if self._rank_not_in_group(group) else all_gather(tensor, group=_sorted(group))

    def _do_broadcast(self, tensor: torch.Tensor, src: int) -> Any:
        broadcast_(tensor if tensor.ndim else tensor.detach()[None], src)  # EpochMetric's non-roots pass shape [1]
        return tensor

    def _do_new_group(self, ranks: list[int], **kwargs: Any) -> Group:
        return Group(_sorted(ranks))

    def _rank_not_in_group(self, group: Any) -> bool:
        return lifecycle.rank() not in (ranks_of(group, current.job()) or ())


def _read_op(op: str, is_bool: bool) -> str:
    return _LOGICAL.get(op, op) if is_bool else op


def _sorted(group: Any) -> Any:
    """Sort the ranks, as Ignite's own groups do. None and a backend's "not a member" value are returned unchanged."""
    ranks = ranks_of(group, current.job())
    return group if group is None or ranks is None else sorted(ranks)
