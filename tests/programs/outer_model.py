"""The model is built outside the elastic function, and rank 1 is killed in the given step."""

import os
import sys

import torch

import rankgroup as rg


def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1, dtype=torch.float64)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def take_step(model, optimizer, step, reduce=list):
    model(torch.full((3,), step / 10, dtype=torch.float64)).square().backward()
    reduce([each.grad for each in model.parameters()])
    optimizer.step()
    optimizer.zero_grad()


model, optimizer = build()


@rg.elastic(every=5)
def train(state):
    assert [os.environ[name] for name in ("RANK", "WORLD_SIZE")] == [str(rg.rank()), str(rg.world_size())]
    state.keep(model=model, optimizer=optimizer)
    for step in range(state.step, 12):
        if (rg.rank(), step) == (1, int(sys.argv[1])):
            os.kill(os.getpid(), 9)
        take_step(model, optimizer, step, lambda gradients: rg.all_reduce_(gradients, "mean"))
        state.commit()


train()
alone = build()
for step in range(12):
    take_step(*alone, step)
torch.testing.assert_close(model.state_dict(), alone[0].state_dict())
