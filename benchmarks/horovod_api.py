"""Our `horovod.torch` beside the real one, in a job of horovodrun's."""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import nn

import rankgroup as rg
import rankgroup.integrations.horovod as ours

from .measuring import MIB, Action, Row, race, show_size
from .training import MODELS, layers, step_of


def rows() -> Iterator[Row]:
    if rg.backend() != "horovod":
        return
    import horovod.torch as real

    ours.init()
    for size in (4, 16 * MIB):
        own, theirs = (_allreduce(hvd, torch.ones(size // 4)) for hvd in (ours, real))
        yield from race(f"`hvd.allreduce`, {show_size(size)}", own, {"Horovod": theirs})
    for width, batch, parameters in MODELS:
        own, theirs = (_step(hvd, layers(width), torch.randn(batch, width)) for hvd in (ours, real))
        yield from race(f"a `DistributedOptimizer` step, {parameters} parameters", own, {"Horovod": theirs})
    ours.shutdown()


def _allreduce(hvd: ModuleType, x: torch.Tensor) -> Action:
    return lambda: hvd.allreduce(x, name=f"{len(x)} elements")


def _step(hvd: ModuleType, model: nn.Module, x: torch.Tensor) -> Action:
    named = model.named_parameters(prefix=f"width{x.shape[1]}")
    return step_of(model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1e-3), named), x)
