"""Plain DDP, in which rank 2 gets its data slowly.

rankgroup run -n 4 --report examples/slow_rank.py [STEPS]
rankgroup status     # meanwhile, in another terminal
"""

import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)


def read(samples):
    time.sleep(0.12 if dist.get_rank() == 2 else 0.04)
    return torch.randn(len(samples), 512)


for batch in DataLoader(range(32 * int(sys.argv[1] if sys.argv[1:] else 300)), batch_size=32, collate_fn=read):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
