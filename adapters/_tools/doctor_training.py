"""The doctor's checks of programs written for torch.distributed: a step of DDP, one of FSDP2, and an abort."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._api import collectives, current
from .._errors import summarize
from .._signals import reraise_if_from_handler
from ..integrations._torch_backend.groups import NAME, abort, as_process_group
from ..torch import private

_SECONDS_BEFORE_ABORT = 0.5
_ABORT_TIMEOUT = timedelta(seconds=30)

Wrap = Callable[[nn.Module, dist.ProcessGroup, torch.device], nn.Module]


def _replicated(model: nn.Module, group: dist.ProcessGroup, device: torch.device) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def _sharded(model: nn.Module, group: dist.ProcessGroup, device: torch.device) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.DeviceMesh.from_group(group, device.type))
    return model


PROGRAMS: dict[str, Wrap] = {"DDP": _replicated, "FSDP2": _sharded}


def failure_of_training(wrap: Wrap, device: torch.device) -> str | None:
    """How the step has failed, on the first rank where it has. All ranks call this."""
    try:
        failure = _compare_gradients(wrap, device)
        return next(filter(None, collectives.all_gather(failure)), None)
    except RuntimeError as error:
        reraise_if_from_handler(error)
        return summarize(error)


def failure_of_abort(device: torch.device) -> str | None:
    """An elastic job aborts its groups when a rank is lost. That must release the ranks that wait for it."""
    job, x = current.job(), torch.ones(4, device=device)
    with private.without_redirection():
        group = dist.new_group(backend="gloo" if device.type == "cpu" else "nccl", timeout=_ABORT_TIMEOUT)
    dist.all_reduce(x, group=group)
    x.cpu()
    started = time.monotonic()
    timer = threading.Timer(_SECONDS_BEFORE_ABORT, partial(abort, [group], on_cpu=True))
    timer.start()
    if job.rank != 0:  # which stays away
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(x, group=group)
            x.cpu()
    timer.join()
    is_prompt = time.monotonic() - started < _ABORT_TIMEOUT.total_seconds() / 2
    dist.destroy_process_group(group)
    failure = None if is_prompt else f"rank {job.rank} was released only by the backend's timeout"
    return next(filter(None, collectives.all_gather(failure)), None)


def _compare_gradients(wrap: Wrap, device: torch.device) -> str | None:
    """With those of one process that has every rank's batch."""
    job = current.job()
    group = dist.new_group(backend=NAME) if job.backend.name == "torch" else as_process_group()
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)).to(device, torch.float64)
    batches, own = torch.randn(job.size, 4, 16).to(device, torch.float64), copy.deepcopy(whole)
    whole(batches).square().mean().backward()

    job.communicators.recorder.start_keeping_all()
    wrapped = wrap(own, group, device)  # DDP's hooks last only as long as it does
    wrapped(batches[job.rank]).square().mean().backward()
    gradients: list[Any] = [each.grad for each in own.parameters()]
    found = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients]
    if not job.communicators.recorder.stop_keeping_all()["calls"] and job.size > 1:
        return f"on rank {job.rank}, no call was recorded"
    expected: list[Any] = [each.grad for each in whole.parameters()]
    return None if all(map(torch.allclose, found, expected)) else f"on rank {job.rank}, the gradients are wrong"
