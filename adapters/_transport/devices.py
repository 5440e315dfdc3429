"""Which accelerator this rank uses."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .interface import CPU


def by_local_rank(local_rank: int) -> torch.device:
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return CPU if kind is None else torch.device(kind.type, local_rank % torch.accelerator.device_count())


def in_use(local_rank: int) -> torch.device:
    """The device that the program has selected. Index 0 counts as no choice, since every new thread starts on it."""
    default = by_local_rank(local_rank)
    index = 0 if default == CPU else torch.accelerator.current_device_index()
    return torch.device(default.type, index) if index else default


def for_received(kind: str, accelerator: Callable[[], torch.device]) -> torch.device:
    """The device for a tensor that a peer sent from a device of type `kind`."""
    return own if kind != "cpu" and (own := accelerator()).type == kind else CPU
