"""A tensor-parallel MLP on a dp x tp mesh.

    torchrun --nproc-per-node 4 examples/tensor_parallel.py

Within a tp group every rank computes the same loss, so the layers use `redistribute`, which computes gradients
as for a single unsharded tensor. Between dp replicas the losses differ, and the gradients are averaged.
"""

import torch
from torch import nn

import rankgroup as rg

WIDTH, HIDDEN, BATCH, STEPS = 8, 14, 16, 5


def whole_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))


def batch(step: int) -> torch.Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).to(rg.device())


class ParallelMLP(nn.Module):
    """Each rank of `tp` holds a slice of the hidden units."""

    def __init__(self, up: nn.Linear, down: nn.Linear, tp: rg.Group) -> None:
        super().__init__()
        self.replicated, self.partial = rg.Layout(tp, rg.Replicate()), rg.Layout(tp, rg.Partial())
        self.up_weight = nn.Parameter(up.weight.chunk(tp.size)[tp.rank].clone())
        self.up_bias = nn.Parameter(up.bias.chunk(tp.size)[tp.rank].clone())
        self.down_weight = nn.Parameter(down.weight.chunk(tp.size, dim=1)[tp.rank].clone())
        self.down_bias = down.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = rg.redistribute(x, self.replicated, self.replicated, grad=rg.Partial())  # identity; backward sums
        hidden = nn.functional.gelu(x @ self.up_weight.T + self.up_bias)
        y = rg.redistribute(hidden @ self.down_weight.T, self.partial, self.replicated)  # sums; backward is identity
        return y + self.down_bias


def main() -> tuple[nn.Module, list[float]]:
    rg.init()
    mesh = rg.Mesh({"dp": -1, "tp": 2 - rg.world_size() % 2})
    dp, tp = mesh["dp"], mesh["tp"]
    first, up, _, down = whole_model()
    model = nn.Sequential(first, ParallelMLP(up, down, tp)).to(rg.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for step in range(STEPS):
        x = batch(step).chunk(dp.size)[dp.rank]
        loss = nn.functional.mse_loss(model(x), x)
        optimizer.zero_grad()
        loss.backward()
        rg.all_reduce_((p.grad for p in model.parameters()), "mean", group=dp)
        optimizer.step()
        losses.append(rg.all_reduce(loss.item(), "mean", group=dp))
        if rg.rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
    return model, losses


if __name__ == "__main__":
    main()
