"""The program that the doctor launches.

With the arguments `LAUNCHER FILE`, it makes each call with tensors on the CPU and on the GPU, and compares the results.
Rank 0 writes a `GpuReport` to that file.
"""

import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import torch
import torch.distributed as dist

from .._api import collectives as calls
from .._api import current, lifecycle
from .._api.layout import Layout
from .._api.lifecycle import rank, world_size
from .._api.point_to_point import send_recv
from .._api.redistribute import redistribute
from .._communicator.operation import STAGING_WARNING
from .._errors import Error, summarize
from .._transport.limits import Limits
from .._values.nest import leaves_of
from .._values.placements import Partial, Replicate, Shard
from ..torch import nccl, private
from .doctor import OBSTACLE, SHARES_MEMORY, STAGED, SUCCESS, GpuReport, Timing
from .doctor_training import PROGRAMS, failure_of_abort, failure_of_training

_ROWS = (24, 40_009)  # small and even; too large to be sent with a handshake, and uneven
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8)
_OPS = ("sum", "mean", "min", "max", "prod")

_TIMEOUT = 60
_ROUNDS = 7
_SIZES = {"4 KiB": (4 << 10, 2.0, 100), "256 MiB": (256 << 20, 1.05, 2)}  # bytes, target, and calls in a round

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


def _check(report: GpuReport, save: Callable[[], None]) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, check in CHECKS.items():
            report.failures[name] = failure_of(check, lifecycle.device())
            save()  # so that a crash in the next one leaves these results
    if report.ranks > 1 and not any(STAGING_WARNING in str(each.message) for each in caught):
        report.nccl = ".".join(map(str, private.nccl_version()))
    for name, wrap in PROGRAMS.items():
        report.failures[name] = failure_of_training(wrap, lifecycle.device())
        save()
    if report.nccl and lifecycle.backend() == "torch":
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # as in an elastic job
        report.failures["abort"] = "it has not returned"
        save()
        report.failures["abort"] = failure_of_abort(lifecycle.device())
        save()


def _seconds_per_call(call: Callable[[torch.Tensor], object], tensor: torch.Tensor, count: int) -> float:
    torch.cuda.synchronize()
    calls.barrier()
    started = time.perf_counter()
    for _ in range(count):
        call(tensor)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def _time(nbytes: int, count: int) -> tuple[float, float]:
    """NCCL's time and ours, measured in turns. The first round connects, and is left out."""
    tensor = torch.zeros(nbytes // 4, device=lifecycle.device())
    both = (dist.all_reduce, calls.all_reduce_)
    rounds = [[_seconds_per_call(call, tensor, count) for call in both] for _ in range(1 + _ROUNDS)]
    theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
    return theirs, ours


def _timings() -> list[Timing]:
    checked = [_time(nbytes, count) for nbytes, _, count in _SIZES.values()]
    lifecycle.shutdown()
    lifecycle.init(timeout=_TIMEOUT, checks=False)
    timings = []
    for (size, (nbytes, target, count)), (theirs, ours) in zip(_SIZES.items(), checked, strict=True):
        theirs_again, unchecked = _time(nbytes, count)
        timings.append(Timing(size, target, theirs, ours, unchecked * theirs / theirs_again))
    return timings


def _try_gpus(launcher: str, file: Path) -> None:
    lifecycle.init(timeout=_TIMEOUT)
    size = world_size()
    is_first = rank() == 0
    report = GpuReport(
        launcher, ranks=size, gpus=min(torch.cuda.device_count(), size), gpu=torch.cuda.get_device_name()
    )
    if report.ranks > report.gpus:
        nccl.allow_sharing_gpus()

    def save() -> None:
        if is_first:
            file.write_bytes(msgspec.json.encode(report))

    _check(report, save)
    if report.nccl and lifecycle.backend() == "torch" and not any(report.failures.values()):
        report.timings = _timings()
    save()


def _try_launcher() -> None:
    lifecycle.init(timeout=30)
    me, size = rank(), world_size()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        total = calls.all_reduce(torch.ones(Limits().large_to_stage // 4, device=lifecycle.device()))
    if current.job().backend.staging_reason or any(STAGING_WARNING in str(each.message) for each in caught):
        print(STAGED, flush=True)
    if connection := current.job().communicators.connection_of(tuple(range(size))):
        if connection.shared_memory:
            print(SHARES_MEMORY, flush=True)
        elif connection.obstacle_to_sharing:
            print(f"{OBSTACLE}on rank {me} {connection.obstacle_to_sharing};", flush=True)
    before = send_recv(me, (me + 1) % size, (me - 1) % size)
    if calls.all_reduce(total.eq(size).all().item() and before == (me - 1) % size, "min"):
        print(SUCCESS.format(backend=lifecycle.backend(), size=size), flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _try_gpus(sys.argv[1], Path(sys.argv[2]))
    else:
        _try_launcher()
