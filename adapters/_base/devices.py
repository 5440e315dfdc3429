"""Which accelerator is this rank's."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .backend import CPU


def by_local_rank(local_rank: int) -> torch.device:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return CPU if kind is None else torch.device(kind.type, local_rank % torch.accelerator.device_count())


def in_use(local_rank: int) -> torch.device:
    """The one that the program has selected. Device 0 says nothing: every new thread starts on it."""
    default = by_local_rank(local_rank)
    index = 0 if default == CPU else torch.accelerator.current_device_index()
    return torch.device(default.type, index) if index else default


def home(kind: str, accelerator: Callable[[], torch.device]) -> torch.device:
    """Where a tensor from a device of that kind arrives."""
    return own if kind != "cpu" and (own := accelerator()).type == kind else CPU
