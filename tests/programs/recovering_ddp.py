"""Stock DDP goes on by `Group.recover` after rank 0 is killed, and ends with the weights of one process."""

import os
import signal

import torch
from torch.nn.parallel import DistributedDataParallel

import rankgroup as rg

STEPS, FATAL_STEP = 20, 8


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1, dtype=torch.float64)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def train_step(model, optimizer, step, part=0, parts=1):
    """The batch is the same however many ranks share it."""
    batch = torch.randn(12, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    inputs = batch.chunk(parts)[part]
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
    optimizer.step()


rg.init()
group, step = rg.Group.world(), 0
model, optimizer = new_model()
while True:
    try:
        # A failed step may have completed on some ranks, so all take the state of the first.
        step, weights, state = rg.broadcast((step, model.state_dict(), optimizer.state_dict()), group=group)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        ddp = DistributedDataParallel(model, process_group=rg.as_process_group(group))
        while step < STEPS:
            if rg.rank() == 0 and step == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            train_step(ddp, optimizer, step, group.rank, group.size)
            step += 1
        rg.barrier(group=group)
        break
    except (RuntimeError, rg.PeerTimeoutError):  # DDP raises plain RuntimeErrors
        ddp = None  # its hooks must leave the parameters
        survivors = group.recover()
        if survivors == group:  # no rank is lost, so the error has another cause
            raise
        group = survivors

reference, optimizer = new_model()
for step in range(STEPS):
    train_step(reference, optimizer, step)
torch.testing.assert_close(model.state_dict(), reference.state_dict())
if group.rank == 0:
    print(f"ranks {list(group)} finished with the weights of one process")
