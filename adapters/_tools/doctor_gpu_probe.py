"""The program that `rankgroup doctor --gpu` launches: `gpu_probe LAUNCHER FILE`. Rank 0 writes a `Report` there."""

from __future__ import annotations

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from .._api import collectives, lifecycle
from .._collectives.channel import STAGING_WARNING
from ..torch import nccl, private
from ..torch.backend import bare_all_reduce
from .doctor_gpu import Report, Timing
from .doctor_gpu_checks import CHECKS, failure_of

_TIMEOUT = 60
_ROUNDS = 7
_SIZES = {"4 KiB": (4 << 10, 2.0, 100), "256 MiB": (256 << 20, 1.05, 2)}  # bytes, target, and calls in a round


def _check(report: Report, save: Callable[[], None]) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, check in CHECKS.items():
            report.failures[name] = failure_of(check, lifecycle.device())
            save()  # so that a crash in the next one leaves these results
    if report.ranks > 1 and not any(STAGING_WARNING in str(each.message) for each in caught):
        report.nccl = ".".join(map(str, private.nccl_version()))


def _seconds_per_call(call: Callable[[torch.Tensor], object], tensor: torch.Tensor, count: int) -> float:
    torch.cuda.synchronize()
    collectives.barrier()
    started = time.perf_counter()
    for _ in range(count):
        call(tensor)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def _time(nbytes: int, count: int) -> tuple[float, float]:
    """NCCL's time and ours, measured in turns. The first round connects, and is left out."""
    tensor, calls = torch.zeros(nbytes // 4, device=lifecycle.device()), (bare_all_reduce, collectives.all_reduce_)
    rounds = [[_seconds_per_call(call, tensor, count) for call in calls] for _ in range(1 + _ROUNDS)]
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


def main(launcher: str, file: Path) -> None:
    lifecycle.init(timeout=_TIMEOUT)
    size, is_first = lifecycle.world_size(), lifecycle.rank() == 0
    report = Report(launcher, ranks=size, gpus=min(torch.cuda.device_count(), size), gpu=torch.cuda.get_device_name())
    if report.ranks > report.gpus:
        nccl.allow_sharing_gpus()

    def save() -> None:
        if is_first:
            file.write_bytes(msgspec.json.encode(report))

    _check(report, save)
    if report.nccl and not any(report.failures.values()):
        report.timings = _timings()
    save()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
