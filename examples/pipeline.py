"""A small transformer in 4 pipeline stages, trained on a 1F1B schedule.

    torchrun --nproc-per-node 4 examples/pipeline.py

The sequence length changes at every step. No stage needs to be told, because each message carries its own shapes.
"""

from collections import deque

import torch
from torch import nn

import rankgroup as rg

STAGES, MICROBATCHES, STEPS = 4, 6, 5
VOCABULARY, WIDTH, LONGEST = 32, 16, 64

Batch = dict[str, torch.Tensor]


class Stage(nn.Module):
    """One transformer block. The first stage also has the embedding, and the last also computes the loss."""

    def __init__(self, index: int) -> None:
        super().__init__()
        torch.manual_seed(index)
        self.block = nn.TransformerEncoderLayer(WIDTH, nhead=2, dim_feedforward=32, dropout=0.0, batch_first=True)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH) if index == 0 else None
        self.positions = nn.Parameter(torch.randn(LONGEST, WIDTH)) if index == 0 else None
        self.head = nn.Linear(WIDTH, VOCABULARY) if index == STAGES - 1 else None

    def forward(self, batch: Batch) -> Batch:
        x, targets = batch["x"], batch["targets"]
        length = x.shape[1]
        if self.embedding:
            x = self.embedding(x) + self.positions[:length]
        x = self.block(x, nn.Transformer.generate_square_subsequent_mask(length, x.device), is_causal=True)
        if self.head:
            return {"loss": nn.functional.cross_entropy(self.head(x).transpose(1, 2), targets) / MICROBATCHES}
        return {"x": x, "targets": targets}


def microbatches(step: int) -> list[Batch]:
    """Sequences of consecutive tokens, each from a random start."""
    starts = torch.randint(VOCABULARY, (MICROBATCHES, 4, 1), generator=torch.Generator().manual_seed(step))
    tokens = (starts + torch.arange(5 + step * 7 % 23)).to(rg.device()) % VOCABULARY
    return [{"x": each[:, :-1], "targets": each[:, 1:]} for each in tokens]


def forward_and_backward(stages: nn.Module, step: int) -> float | None:
    """Accumulate this rank's gradients. The last rank returns the loss."""
    rank, last = rg.rank(), rg.world_size() - 1
    data = deque(microbatches(step) if rank == 0 else ())
    in_flight: deque[tuple[Batch, Batch]] = deque()
    sends, losses = [], []

    def forward() -> None:
        given = data.popleft() if rank == 0 else rg.recv(rank - 1)
        output = stages(given)
        in_flight.append((given, output))
        if rank < last:
            sends.append(rg.send(output, rank + 1, async_op=True))

    def backward() -> None:
        given, output = in_flight.popleft()
        if rank == last:
            output["loss"].backward()
            losses.append(output["loss"].item())
        else:
            output["x"].backward(rg.recv(rank + 1))
        if rank > 0:
            sends.append(rg.send(given["x"].grad, rank - 1, async_op=True))

    warm_up = min(last - rank, MICROBATCHES)
    for action in [forward] * warm_up + [forward, backward] * (MICROBATCHES - warm_up) + [backward] * warm_up:
        action()
    for send in sends:
        send.wait()
    return sum(losses) if losses else None


def main() -> tuple[nn.Module, list[float | None]]:
    rg.init()
    rank, size = rg.rank(), rg.world_size()
    if size > STAGES:
        raise SystemExit(f"run this on at most {STAGES} ranks")
    stages = nn.Sequential(*map(Stage, range(rank * STAGES // size, (rank + 1) * STAGES // size))).to(rg.device())
    optimizer = torch.optim.SGD(stages.parameters(), lr=0.5)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        losses.append(forward_and_backward(stages, step))
        optimizer.step()
        if rank == size - 1:
            print(f"step {step}: loss {losses[-1]:.4f}")
    return stages, losses


if __name__ == "__main__":
    main()
