"""A step of stock DistributedDataParallel through `as_process_group`, beside the same on Gloo."""

import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

import rankgroup as rg

from .measuring import Action, Row, race


def rows() -> Iterator[Row]:
    if rg.backend() == "torch":
        return
    with tempfile.TemporaryDirectory() as folder:
        address = f"file://{rg.broadcast(folder)}/store"
        dist.init_process_group("gloo", address, rank=rg.rank(), world_size=rg.world_size())
        for width, parameters in [(128, "66 thousand"), (1024, "4 million")]:
            ours, stock = _step(width, rg.as_process_group()), _step(width, dist.group.WORLD)
            yield from race(f"a DDP step, {parameters} parameters", ours, {"DDP on Gloo": stock})
        rg.barrier()


def _step(width: int, group: dist.ProcessGroup) -> Action:
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, width)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step
