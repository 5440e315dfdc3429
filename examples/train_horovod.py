"""A plain Horovod script. It prints the same on Horovod, and where Horovod is not installed.

horovodrun -np 4 python examples/train_horovod.py
rankgroup run -n 4 examples/train_horovod.py
"""

import horovod.torch as hvd
import torch

hvd.init()
torch.manual_seed(hvd.rank())
inputs = torch.randn(64, 3)
targets = inputs @ torch.tensor([[1.0], [-2.0], [3.0]])

model = torch.nn.Linear(3, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * hvd.size() ** 0.5, momentum=0.5)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

for _ in range(10):
    for x, y in zip(inputs.split(16), targets.split(16), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()

loss = hvd.allreduce(loss.detach(), name="loss")
if hvd.rank() == 0:
    print(f"{hvd.size()} ranks: loss {loss:.4f}, weights {[round(each, 2) for each in model.weight[0].tolist()]}")
