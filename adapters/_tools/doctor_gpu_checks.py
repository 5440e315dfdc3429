"""The calls that `rankgroup doctor --gpu` makes twice, with tensors on the CPU and on the GPU, and then compares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from .._api import collectives as calls
from .._api.layout import Layout
from .._api.lifecycle import rank, world_size
from .._api.point_to_point import send_recv
from .._api.redistribute import redistribute
from .._errors import Error, summarize
from .._values.nest import leaves_of
from .._values.placements import Partial, Replicate, Shard

_ROWS = (24, 40_009)  # small and even; too large to be sent with a handshake, and uneven
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8)
_OPS = ("sum", "mean", "min", "max", "prod")

Check: TypeAlias = Callable[[torch.Tensor], Any]


def _async_on_two_groups(x: torch.Tensor) -> Any:
    groups = (None, range(max(world_size() - 1, 2))[::-1] if world_size() > 1 else None)
    works = [calls.all_reduce_(x + turn, group=groups[turn % 2], async_op=True) for turn in range(6)]
    return [work.wait() for work in reversed(works)]


def _redistribute(x: torch.Tensor) -> Any:
    moves = ((Shard(0), Shard(1)), (Shard(1), Replicate()), (Partial(), Shard(0)), (Partial(), Replicate()))
    return [redistribute(x, Layout(None, source), Layout(None, target)) for source, target in moves]


def _gradients(x: torch.Tensor) -> Any:
    x = x.float().requires_grad_()
    results = [calls.all_reduce(x), calls.all_gather(x, dim=0), calls.reduce_scatter(x), calls.broadcast(x)]
    return torch.autograd.grad([each.sum() * (rank() + 1) for each in results + _redistribute(x)], x)


CHECKS: dict[str, Check] = {
    "all_reduce": lambda x: [calls.all_reduce(x, op) for op in _OPS],
    "all_reduce_": lambda x: calls.all_reduce_([x.clone(), (x + 1).t(), x[0].cpu().clone()])[:2],
    "deterministic": lambda x: calls.all_reduce(x, deterministic=True),
    "reduce": lambda x: calls.reduce(x, world_size() - 1),
    "reduce_scatter": lambda x: [calls.reduce_scatter(x, dim=dim) for dim in (0, 1)],
    "broadcast": lambda x: calls.broadcast({"x": x, "t": x.t()} if rank() == 0 else None),
    "broadcast_": lambda x: calls.broadcast_(x.clone(), world_size() - 1),
    "all_gather": lambda x: [calls.all_gather(each, dim=dim) for each in (x, x[rank() :]) for dim in (None, 0)],
    "gather": lambda x: calls.gather([x, x[rank() :]]),
    "scatter": lambda x: calls.scatter([x[member:] for member in range(world_size())]),
    "all_to_all": lambda x: calls.all_to_all([x[member:] + member for member in range(world_size())]),
    "send_recv": lambda x: send_recv(x, (rank() + 1) % world_size(), (rank() - 1) % world_size()),
    "redistribute": _redistribute,
    "async, on two groups": _async_on_two_groups,
    "gradients": _gradients,
}


def failure_of(check: Check, device: torch.device) -> str | None:
    """How the check has failed, on the first rank where it has. All ranks call this."""
    failures = []
    try:
        for rows in _ROWS:
            for dtype in _DTYPES:
                # Small whole numbers, whose sums and products are exact in any order.
                x = torch.randint(-3, 4, (rows, 8), generator=torch.Generator().manual_seed(rank())).to(dtype)
                if not _are_equal(check(x), check(x.to(device)), device):
                    failures.append(f"on rank {rank()}, the result for {dtype}[{rows}, 8] differs from the CPU's")
        return next((each[0] for each in calls.all_gather(failures) if each), None)
    except Error as error:
        return summarize(error)


def _are_equal(expected: Any, found: Any, device: torch.device) -> bool:
    def is_same(on_cpu: torch.Tensor, on_gpu: torch.Tensor) -> bool:
        same_kind = (on_gpu.device, on_gpu.dtype) == (device, on_cpu.dtype)
        return same_kind and torch.equal(on_gpu.cpu(), on_cpu)

    wanted, leaves = leaves_of(expected), leaves_of(found)
    pairs = zip(wanted, leaves, strict=False)
    return len(wanted) == len(leaves) and all(b is None if a is None else is_same(a, b) for a, b in pairs)
