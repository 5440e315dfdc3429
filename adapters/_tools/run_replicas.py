"""`rankgroup run --check-replicas`: comparing data-parallel ranks' parameters after optimizer steps."""

import functools
import sys
import traceback
from collections.abc import Mapping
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

_HOOKED_STEP = Optimizer.profile_hook_step(Optimizer.step).__code__  # it wraps every `step`, and calls the hooks

# Those that have run forward since their optimizer stepped. Others may be garbage that only some ranks have collected.
_wrappers: WeakKeyDictionary[DistributedDataParallel, None] = WeakKeyDictionary()
_steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


@functools.cache
def check_every(interval: int) -> None:
    def after_step(optimizer: Optimizer, *_: object) -> None:
        # An optimizer may step another, whose parameters need not agree yet, as in ZeRO.
        if sum(frame.f_code is _HOOKED_STEP for frame, _ in traceback.walk_stack(sys._getframe())) == 1:
            _steps[optimizer] = count = _steps.get(optimizer, 0) + 1
            if count % interval == 0:
                _check(optimizer, f", after optimizer step {count}")
            elif count % interval == interval - 1:
                _take_wrappers(optimizer)

    private.watch_ddp(lambda wrapper: _wrappers.setdefault(wrapper, None))
    register_optimizer_step_post_hook(private.keep_from_compiler(after_step))


def _check(optimizer: Optimizer, when: str) -> None:
    if found := replicated_by(optimizer):
        _check_by_name(*found, when)
        return
    for wrapper, parameters in _take_wrappers(optimizer):
        ranks = tuple(dist.get_process_group_ranks(wrapper.process_group))
        replicas.check(parameters, current.job().resolve(ranks, "replicas", needs_declaration=False), when=when)


def _take_wrappers(optimizer: Optimizer) -> list[tuple[DistributedDataParallel, dict[str, torch.Tensor]]]:
    """Those whose parameters it has just updated, with these."""
    stepped, taken = {parameter for group in optimizer.param_groups for parameter in group["params"]}, []
    for wrapper in [each for each in _wrappers if private.is_registered(each.process_group)]:
        if own := {name: each for name, each in private.replicated_parameters(wrapper).items() if each in stepped}:
            del _wrappers[wrapper]
            taken.append((wrapper, own))
    return taken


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
