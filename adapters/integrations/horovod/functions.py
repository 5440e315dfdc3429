"""Sending parameters, optimizer state and other objects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from . import submitting
from .optimizer import without_reduction
from .process_sets import ProcessSet, global_process_set
from .submission import wait_for_all


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    return submitting.broadcast_object(obj, root_rank, name or "object", process_set, pickles=True).wait()


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    return list(submitting.allgather_object(obj, name or "object", global_process_set).wait())


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrite the tensors of a `state_dict()`, `named_parameters()` or `parameters()` with the root's."""
    if isinstance(params, str | torch.Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"hvd.broadcast_parameters takes a state dict or a list, got {type(params).__name__}")
    items = params.items() if isinstance(params, Mapping) else params
    pairs = [item if isinstance(item, tuple) else (None, item) for item in items]
    wait_for_all([submitting.broadcast(x, root_rank, name, global_process_set, in_place=True) for name, x in pairs])


def broadcast_optimizer_state(optimizer: Optimizer, root_rank: int, model: torch.nn.Module | None = None) -> None:
    """Overwrite the optimizer's state and options with the root's. `model` tells which gradients are sparse."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("hvd.broadcast_optimizer_state cannot broadcast the state of LBFGS")
    if broadcast_object(not optimizer.state, root_rank, "whether the optimizer is new"):
        _step_with_zeros(optimizer, model)
    own = optimizer.state_dict()
    roots = submitting.broadcast_object(own, root_rank, "optimizer state", global_process_set, pickles=False).wait()
    if roots is not own:
        groups = optimizer.param_groups
        optimizer.load_state_dict(roots)
        # A scheduler that was made for the optimizer before it was wrapped still writes to these dicts.
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups


def _step_with_zeros(optimizer: Optimizer, model: torch.nn.Module | None) -> None:
    """Horovod creates the state this way. The step counts in Adam, and decays weights, so training depends on it."""
    modules = model.modules() if model is not None and isinstance(optimizer, torch.optim.SGD) else ()
    sparse = {parameter for each in modules if getattr(each, "sparse", False) for parameter in each.parameters(False)}
    trainable = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    gradients = [parameter.grad for parameter in trainable]
    try:
        for parameter in trainable:
            is_sparse = parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
            parameter.grad = torch.zeros_like(parameter).to_sparse(1) if is_sparse else torch.zeros_like(parameter)
        with without_reduction(optimizer):
            optimizer.step()
    finally:
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.grad = gradient
