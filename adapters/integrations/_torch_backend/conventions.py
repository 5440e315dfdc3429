"""What the methods of a torch `ProcessGroup` take and fill, in the forms that rankgroup's calls use."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._collectives import transforms
from ..._collectives.tensors import describe, plain
from ..._transport.interface import EngineCall
from ..._waiting import FOREVER
from ...torch.arguments import BitwiseOp, read_op

Tensors = Sequence[torch.Tensor]


def listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def inner(tensors: Any) -> list[torch.Tensor]:
    """torch wraps a list in another, a remnant of multi-device processes."""
    return listed(tensors[0] if tensors and not isinstance(tensors[0], torch.Tensor) else tensors)


def detached(tensors: Tensors) -> list[torch.Tensor]:
    return [*map(plain, tensors)]


def shares(whole: torch.Tensor, members: int) -> Tensors:
    """Each member's part, as a view. torch lets the shape be anything if the tensor is contiguous."""
    with transforms.suspended():
        whole = plain(whole)
        if not whole.is_contiguous() and len(whole) % members:
            raise ValueError(f"a {describe(whole)} that is not contiguous cannot be cut into {members} equal parts")
        return (whole.view(-1) if whole.is_contiguous() else whole).tensor_split(members)


def op_of(opts: Any, default: Any, tensors: Tensors) -> Any:
    """The short forms of torch's methods pass the op in the place of `opts`, or by name."""
    op = getattr(opts, "reduceOp", default if opts is None or isinstance(opts, int) else opts)
    name = read_op(op) or ""
    if name == "SUM" and {each.dtype for each in tensors} == {torch.bool}:
        return "max"  # torch's sum of bools is a bool
    return BitwiseOp.__members__.get(name, op)


def for_nccl(method: str, opts: Any, outputs: Tensors, *arguments: Any) -> EngineCall | None:
    """The call, if it has one output, on a GPU, and all of its tensors are contiguous."""
    if len(outputs) != 1 or outputs[0].is_cpu or not hasattr(opts, "timeout"):
        return None
    tensors = [tensor for argument in arguments for tensor in listed(argument)]
    if not all(each.is_contiguous() for each in tensors):
        return None
    options = type(opts)()  # asynchronous, so that NCCL returns a `Work`; and our own deadline applies
    options.timeout = FOREVER
    for name in filter(functools.partial(hasattr, opts), ("reduceOp", "rootRank")):
        setattr(options, name, getattr(opts, name))
    return EngineCall(method, [*arguments, options], tensors)


def fill_with_sparse_sum(output: torch.Tensor, parts: Sequence[Tensors]) -> None:
    """`parts` has each member's indices and values."""
    indices, values = torch.cat([each[0] for each in parts], 1), torch.cat([each[1] for each in parts])
    with torch.no_grad():
        output.copy_(torch.sparse_coo_tensor(indices, values, output.shape, check_invariants=True).coalesce())
