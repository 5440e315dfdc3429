"""Unchanged data-parallel training, in which a bit of rank 1's model flips before step 10."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))


def train(model, optimizer, steps, bias=None):
    for step in range(1, steps + 1):
        if step == 10 and rank == 1 and bias is not None:
            bias.data.view(torch.int32)[0] ^= 1 << 20
        optimizer.zero_grad()
        model(torch.full((2, 4), rank + 1.0)).sum().backward()
        optimizer.step()


if sys.argv[1] == "ddp":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DistributedDataParallel(build())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1e-3), 8)
    with Join([model := DistributedDataParallel(build())]):
        train(model, torch.optim.SGD(model.parameters(), 1e-3), 3 + 3 * rank)
    garbage = DistributedDataParallel(layers := build())  # which only some ranks have collected
    garbage = garbage if rank else None
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
else:
    import horovod.torch as hvd

    hvd.init()
    rank, model = hvd.rank(), build()
    train(model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-3)), 3 + 3 * rank)
    hvd.join()
    model = layers = build()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-3), model.named_parameters())
sys.stdout.write("alike so far\n")
train(model, optimizer, 20, layers[1].bias)
