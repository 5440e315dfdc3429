"""DDP goes on after rank 0 is killed, and ends with the weights that one process computes.

rankgroup run -n 4 --min-ranks 2 examples/survive.py
"""

import os
import signal

import torch
from torch.nn.parallel import DistributedDataParallel

import rankgroup as rg

torch.manual_seed(0)
data = torch.randn(100, 3, dtype=torch.float64)


@rg.elastic
def train(state):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(3, 1, dtype=torch.float64))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    state.keep(model=model, optimizer=optimizer)  # loads the last commit, if there is one
    batches = rg.BatchSampler(len(data), 16, epochs=3, start=state.step)
    for x in torch.utils.data.DataLoader(data, batch_sampler=batches):
        if (rg.world_size(), rg.rank(), state.step) == (4, 0, 8):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        (loss * batches.weight(state.step)).backward()
        optimizer.step()
        state.commit()
    return model.module.weight


weight = train()
if rg.rank() == 0:
    print(f"{rg.world_size()} rank(s) finished with the weights {weight.detach().numpy().round(8)}")
