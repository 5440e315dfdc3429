"""all_reduce_ and broadcast_: the tensors of a value, as the outputs of a call on tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .._collectives import tensors
from .._collectives.move import Broadcast
from .._collectives.plan import plan_for
from .._collectives.reduce import Reduce
from .nest import Nest
from .reduce import leaves_by_place

_Specs = tuple[tensors.Spec | str, ...]  # for each leaf: a tensor's spec, or text for one that is not to be written


def all_reduce_in_place(value: Any, op: str, *, deterministic: bool, checks: bool) -> Reduce:
    value, nest, outputs, specs = _take_apart(value)
    plan = plan_for(specs, op, deterministic, nest)
    operation = Reduce(outputs, outputs, op, None, deterministic, checks, plan)
    operation.returned = value
    if nest:
        operation.describe_leaves = partial(leaves_by_place, nest, specs)
    return operation


def broadcast_in_place(value: Any, root: int, *, checks: bool) -> Broadcast:
    value, nest, outputs, specs = _take_apart(value)
    operation = Broadcast(outputs, root, checks=checks, plan=plan_for(specs, nest=nest))
    operation.returned = value
    if nest:
        operation.describe_leaves = partial(leaves_by_place, nest, specs)
    return operation


def _take_apart(value: Any) -> tuple[Any, Nest | None, list[torch.Tensor], _Specs]:
    """The value to return, which is a list for an iterator; its nest, unless it is a lone tensor; and its leaves."""
    if isinstance(value, torch.Tensor) and (tensor := tensors.checked(value)).nbytes:
        return value, None, [tensor], (tensors.spec(tensor),)
    value = list(value) if hasattr(value, "__next__") else value
    nest = Nest(value, iterables=True)
    return value, nest, *_distinct(nest.map(_check))


def _check(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        return tensors.checked(leaf)
    if leaf is None:
        return None
    raise TypeError(
        f"a {type(leaf).__name__} cannot be changed in place, only tensors; use the form without the underscore"
    )


def _distinct(leaves: Sequence[torch.Tensor | None]) -> tuple[list[torch.Tensor], _Specs]:
    """The tensors that have elements, with a tied one listed once; and the specs of all leaves."""
    chosen = [leaf for leaf in leaves if leaf is not None and leaf.nbytes]
    if len(set(map(torch.Tensor.data_ptr, chosen))) == len(leaves):  # the usual case
        return chosen, tuple(map(tensors.spec, chosen))
    chosen = []
    specs: list[tensors.Spec | str] = []
    by_address: dict[int, list[int]] = {}
    for leaf in leaves:
        if leaf is None or not leaf.nbytes:
            specs.append("None" if leaf is None else tensors.describe(leaf))
            continue
        same_address = by_address.setdefault(leaf.data_ptr(), [])
        if same_address and (tied := [index for index in same_address if _view(chosen[index]) == _view(leaf)]):
            specs.append(f"tied to tensor {tied[0]}")
            continue
        same_address.append(len(chosen))
        chosen.append(leaf)
        specs.append(tensors.spec(leaf))
    return chosen, tuple(specs)


def _view(tensor: torch.Tensor) -> object:
    """Equal for tensors at one address that have the same elements."""
    return tensors.spec(tensor), tensor.is_contiguous() or tensor.stride(), tensor.is_conj(), tensor.is_neg()
