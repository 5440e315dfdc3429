"""`rankgroup run --check-replicas`: comparing data-parallel ranks' parameters after optimizer steps."""

import functools
import sys
import traceback
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._api import current, replicas
from ..integrations.horovod import Sum, allreduce
from ..integrations.horovod.optimizer import replicated_by
from ..integrations.horovod.session import ProcessSet
from ..torch import private

_wrappers: WeakKeyDictionary[DistributedDataParallel, None] = WeakKeyDictionary()  # in the same order on all ranks
_steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


@functools.cache
def check_every(interval: int) -> None:
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_and_note(wrapper: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
        construct(wrapper, *arguments, **options)
        _wrappers[wrapper] = None

    def after_step(optimizer: Optimizer, *_: object) -> None:
        # An optimizer may step another, whose parameters need not agree yet, as in ZeRO.
        step = sys._getframe(1)
        if not any(frame.f_code is step.f_code for frame, _ in traceback.walk_stack(step.f_back)):
            _steps[optimizer] = count = _steps.get(optimizer, 0) + 1
            if count % interval == 0:
                _check(optimizer, f", after optimizer step {count}")

    DistributedDataParallel.__init__ = construct_and_note  # type: ignore[method-assign, assignment]
    register_optimizer_step_post_hook(private.keep_from_compiler(after_step))


def _check(optimizer: Optimizer, when: str) -> None:
    if found := replicated_by(optimizer):
        _check_by_name(*found, when)
        return
    stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for wrapper in [*_wrappers]:
        if own := {name: each for name, each in private.replicated_parameters(wrapper).items() if each in stepped}:
            ranks = tuple(dist.get_process_group_ranks(wrapper.process_group))
            replicas.check(own, current.job().resolve(ranks, "replicas", needs_declaration=False), when=when)


def _check_by_name(parameters: Mapping[str, torch.Tensor], process_set: ProcessSet, when: str) -> None:
    """By allreduce, to which a rank that has called Horovod's `join` adds zeros."""
    ranks, checksums = [*process_set], replicas.checksums_of(parameters)

    def gather(values: list[int], name: str) -> dict[int, list[int]]:
        table = torch.zeros(len(ranks), 1 + len(values), dtype=torch.int64)
        table[process_set.rank()] = torch.tensor([1, *values])
        rows = allreduce(table, op=Sum, name=f"check_replicas {name}", process_set=process_set).tolist()
        return {rank: row for rank, (is_present, *row) in zip(ranks, rows, strict=True) if is_present}

    if len({row[0] for row in gather([replicas.combined(checksums)], "summary").values()}) > 1:
        rows = gather([*checksums.values()], "leaves")
        raise replicas.disagreement({rank: dict(zip(checksums, row, strict=True)) for rank, row in rows.items()}, when)
