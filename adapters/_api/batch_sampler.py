"""`BatchSampler`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Sampler

from .._arguments import as_integer, read_flag
from .._transport.interface import CPU
from . import current


class BatchSampler(Sampler[list[int]]):
    """This rank's share of each global batch, from step `start` on, for `DataLoader(batch_sampler=...)`.

    A global batch depends only on the step and the seed, so each of the `size` samples is used once an epoch, however
    many ranks there are. An epoch's last batch may be smaller. A rank that it has no sample for gets a repeated one,
    whose `weight` is 0.
    """

    def __init__(
        self, size: int, batch_size: int, *, epochs: int = 1, start: int = 0, shuffle: bool = True, seed: int = 0
    ) -> None:
        self.size, self.batch_size = _read(size, "size", 1), _read(batch_size, "batch_size", 1)
        self.epochs, self.start = _read(epochs, "epochs", 0), _read(start, "start", 0)
        self.shuffle, self.seed = read_flag(shuffle, "shuffle"), _read(seed, "seed", -math.inf)
        self.steps_per_epoch = -(-self.size // self.batch_size)
        self._rank, self._ranks = current.job().rank, current.job().size

    def __len__(self) -> int:
        return max(self.epochs * self.steps_per_epoch - self.start, 0)

    def __iter__(self) -> Iterator[list[int]]:
        for step in range(self.start, self.epochs * self.steps_per_epoch):
            if step == self.start or step % self.steps_per_epoch == 0:
                order = self._order(step // self.steps_per_epoch)
            batch, own = self._positions(step)
            yield order[own.start : own.stop].tolist() or [int(order[batch.start])]

    def weight(self, step: int) -> float:
        """The factor on this rank's mean loss at that step, with which the ranks' average is the batch's mean."""
        batch, own = self._positions(_read(step, "step", 0))
        return len(own) * self._ranks / len(batch)

    def _order(self, epoch: int) -> torch.Tensor:
        if not self.shuffle:
            return torch.arange(self.size, device=CPU)
        generator = torch.Generator(CPU).manual_seed((self.seed + epoch) % 2**64)  # as DistributedSampler does
        return torch.randperm(self.size, generator=generator, device=CPU)

    def _positions(self, step: int) -> tuple[range, range]:
        """In the epoch's order: of the step's batch, and of this rank's share."""
        batch = range(self.size)[step % self.steps_per_epoch * self.batch_size :][: self.batch_size]
        each, more = divmod(len(batch), self._ranks)
        return batch, batch[self._rank * each + min(self._rank, more) :][: each + (self._rank < more)]


def _read(value: Any, name: str, least: float) -> int:
    if (number := as_integer(value)) is None:
        raise TypeError(f"BatchSampler: {name} must be an integer, got {type(value).__name__}")
    if number < least:
        raise ValueError(f"BatchSampler: {name} must be {least} or more, got {number}")
    return number
