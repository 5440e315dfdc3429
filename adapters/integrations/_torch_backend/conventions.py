"""What the methods of a torch `ProcessGroup` take and fill, in the forms that rankgroup's calls use."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._transport.interface import EngineCall
from ..._waiting import FOREVER
from ...torch.arguments import BitwiseOp, read_op

Tensors = Sequence[torch.Tensor]


def listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def inner(tensors: Any) -> list[torch.Tensor]:
    """torch wraps a list in another, a remnant of multi-device processes."""
    return listed(tensors[0] if tensors and not isinstance(tensors[0], torch.Tensor) else tensors)


def flat(tensors: Tensors) -> list[torch.Tensor]:
    return [each.detach().reshape(-1) for each in tensors]


def with_a_dim(tensors: Tensors) -> Any:
    """To torch, a 0-d tensor on one rank matches a tensor of length 1 on another. A lone tensor needs no list."""
    return tensors[0] if len(tensors) == 1 else [each if each.ndim else each.detach()[None] for each in tensors]


def counts(tensors: Tensors) -> str:
    """What the members of a call must agree on. torch lets shapes differ."""
    words = [_count("cpu" if each.is_cpu else each.device.type, each.dtype, each.numel()) for each in tensors]
    return f"{len(words)} x {words[0]}" if len(words) > 1 and len(set(words)) == 1 else ", ".join(words)


@functools.lru_cache(1024)
def _count(kind: str, dtype: torch.dtype, elements: int) -> str:
    return f"{kind} {str(dtype).removeprefix('torch.')}[{elements}]".removeprefix("cpu ")


def is_share_of(part: torch.Tensor, whole: torch.Tensor, members: int) -> bool:
    """On the CPU, with elements, and as torch requires."""
    return part.is_cpu and whole.is_cpu and part.dtype is whole.dtype and 0 < part.numel() * members == whole.numel()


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


def fill(name: str, outputs: Tensors, results: Tensors) -> None:
    """torch's calls fill tensors of the same number of elements, whatever their shape."""
    for output, result in zip(outputs, results, strict=True):
        if (output.dtype, output.numel()) != (result.dtype, result.numel()):
            given, arrived = (f"{each.dtype}{list(each.shape)}" for each in (output, result))
            raise OutputError(f"{name}: the output is {given}, but the result is {arrived}")
        with torch.inference_mode(output.is_inference()):
            output.detach().copy_(result.view(output.shape))


def fill_with_sparse_sum(output: torch.Tensor, parts: Sequence[Tensors]) -> None:
    """`parts` has each member's indices and values."""
    indices, values = torch.cat([each[0] for each in parts], 1), torch.cat([each[1] for each in parts])
    with torch.no_grad():
        output.copy_(torch.sparse_coo_tensor(indices, values, output.shape, check_invariants=True).coalesce())


class OutputError(ValueError, RuntimeError):
    """Gloo raises a `RuntimeError` for an output that does not fit."""
