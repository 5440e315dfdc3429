"""A contrastive loss whose negatives come from every rank, through a differentiable gather.

    torchrun --nproc-per-node 4 examples/contrastive_loss.py

Each rank computes the loss of its own rows, and the total loss is their sum. The gather's backward gives each rank
the gradient of that total with respect to its keys. Batch sizes may differ between ranks.
"""

import torch
from torch import nn

import rankgroup as rg

WIDTH, BATCH, STEPS = 8, 14, 5


def encoder() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, 4)).to(rg.device())


def views(step: int) -> torch.Tensor:
    """Two noisy copies of each sample."""
    generator = torch.Generator().manual_seed(step)
    samples = torch.randn(BATCH, WIDTH, generator=generator)
    return (samples + 0.1 * torch.randn(2, BATCH, WIDTH, generator=generator)).to(rg.device())


def main() -> tuple[nn.Module, list[float]]:
    rg.init()
    model = encoder()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    rows = torch.arange(BATCH, device=rg.device()).tensor_split(rg.world_size())[rg.rank()]
    losses = []
    for step in range(STEPS):
        queries, keys = model(views(step)[:, rows])
        logits = queries @ rg.all_gather(keys, dim=0).T
        loss = nn.functional.cross_entropy(logits, rows, reduction="sum") / BATCH
        optimizer.zero_grad()
        loss.backward()
        rg.all_reduce_(p.grad for p in model.parameters())
        optimizer.step()
        losses.append(rg.all_reduce(loss.item()))
        if rg.rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
    return model, losses


if __name__ == "__main__":
    main()
