"""A whole step of stock DDP and FSDP2 on the "rankgroup" backend, beside the same on Gloo."""

import tempfile
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

import rankgroup as rg

from .measuring import Action, Row, race

# The width, the batch size, and the number of parameters. A batch of 1 makes communication count the most.
MODELS = [(256, 1, "263 thousand"), (1024, 32, "4 million")]


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        if rg.backend() != "torch":
            address = f"file://{rg.broadcast(folder)}/store"
            dist.init_process_group("gloo", address, rank=rg.rank(), world_size=rg.world_size())
        ours = dist.new_group(backend="rankgroup")
        for name, wrap in [("a DDP", replicated), ("an FSDP2", _sharded)]:
            for width, batch, parameters in MODELS:
                own, stock = (step_with(wrap, width, batch, group) for group in (ours, dist.group.WORLD))
                yield from race(f"{name} step, {parameters} parameters", own, {"the same on Gloo": stock})
        rg.barrier()


def replicated(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def _sharded(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.DeviceMesh.from_group(group, "cpu")
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh)
    return model


def step_with(wrap: Callable[..., nn.Module], width: int, batch: int, group: dist.ProcessGroup) -> Action:
    model = wrap(layers(width), group)
    return step_of(model, torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(batch, width))


def layers(width: int) -> nn.Sequential:
    return nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())])


def step_of(model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor) -> Action:
    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step
