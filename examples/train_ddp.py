"""Stock DistributedDataParallel on any backend: first on the odd ranks only, then on all ranks.

mpirun -np 4 python examples/train_ddp.py
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankgroup as rg

WIDTH, BATCH, STEPS = 8, 24, 3


def whole_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, WIDTH)).to(rg.device())


def batch(step: int) -> torch.Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).to(rg.device())


def train(group: rg.Group) -> nn.Module:
    model = DistributedDataParallel(whole_model(), process_group=rg.as_process_group(group))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        x = batch(step).chunk(group.size)[group.rank]
        loss = nn.functional.mse_loss(model(x), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    mean = rg.all_reduce(loss.item(), "mean", group=group)
    if group.rank == 0:
        print(f"{group} on {rg.backend()}: loss {mean:.4f}")
    return model.module


def main() -> list[nn.Module]:
    rg.init()
    groups = [rg.Group(range(1, rg.world_size(), 2) or [0]), rg.Group.world()]
    return [train(group) for group in groups if group.is_member]


if __name__ == "__main__":
    main()
