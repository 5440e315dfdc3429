"""A stock DDP script with a common bug: rank 0 has one batch fewer. It fails on purpose.

torchrun --nproc-per-node 2 examples/uneven_ddp.py
rankgroup run -n 2 examples/uneven_ddp.py
"""

from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=10))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
for batch in torch.randn(3 + dist.get_rank(), 4, 8):
    model(batch).sum().backward()
dist.barrier()
dist.destroy_process_group()
