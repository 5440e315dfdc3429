"""Ranks 0 and 1 train a model sharded by rows, and send its weights to ranks 2 and 3, sharded by columns.

    torchrun --nproc-per-node 4 examples/hand_over_weights.py

The inference ranks need no keys or shapes in advance, and the transfer never assembles a full matrix on any rank.
"""

import torch
from torch import nn

import rankgroup as rg

WIDTH, BATCH, STEPS = 7, 8, 3
TRAINERS, SERVERS = rg.Group([0, 1]), rg.Group([2, 3])

TRAINING = rg.Layout(TRAINERS, rg.Shard(0))
SERVING = rg.Layout(SERVERS, lambda path, ndim: rg.Shard(1) if path[-1] == "weight" else rg.Replicate())

Weights = dict[str, torch.Tensor]


def whole_model() -> nn.Linear:
    torch.manual_seed(0)
    return nn.Linear(WIDTH, WIDTH).to(rg.device())


def batch(step: int) -> torch.Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).to(rg.device())


def train(shards: Weights, step: int) -> None:
    """Each trainer takes half of the batch, so its gradient for the full weights is a partial sum."""
    whole = rg.redistribute(shards, TRAINING, rg.Layout(TRAINERS, rg.Replicate()), grad=rg.Partial())
    x = batch(step).chunk(TRAINERS.size)[TRAINERS.rank]
    loss = nn.functional.mse_loss(nn.functional.linear(x, **whole), x) / TRAINERS.size
    gradients = torch.autograd.grad(loss, list(shards.values()))
    with torch.no_grad():
        for shard, gradient in zip(shards.values(), gradients, strict=True):
            shard -= 0.5 * gradient


def serve(columns: Weights, x: torch.Tensor) -> torch.Tensor:
    share = x.chunk(SERVERS.size, dim=1)[SERVERS.rank] @ columns["weight"].T
    return rg.all_reduce(share, group=SERVERS) + columns["bias"]


def main() -> list[torch.Tensor]:
    rg.init()
    shards, answers = None, []
    if TRAINERS.is_member:
        weights = whole_model().state_dict()
        shards = {
            key: each.chunk(TRAINERS.size)[TRAINERS.rank].clone().requires_grad_() for key, each in weights.items()
        }
    for step in range(STEPS):
        if TRAINERS.is_member:
            train(shards, step)
        with torch.no_grad():
            columns = rg.redistribute(shards, TRAINING, SERVING)
        if SERVERS.is_member:
            answers.append(serve(columns, batch(STEPS)))
        if SERVERS.rank == 0:
            print(f"after step {step}: error {nn.functional.mse_loss(answers[-1], batch(STEPS)):.4f}")
    return answers


if __name__ == "__main__":
    main()
