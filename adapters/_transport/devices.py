"""This rank's accelerator."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .interface import CPU

_have_held_tensors: set[torch.device] = set()  # since asking is slow


@functools.cache
def by_local_rank(local_rank: int) -> torch.device:
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return CPU if kind is None else torch.device(kind.type, local_rank % torch.accelerator.device_count())


def running_module() -> Any:
    """`torch.cuda`, or its like for another accelerator that has streams. None until the program has started it."""
    module = torch.get_device_module()
    return module if module is not torch.cpu and hasattr(module, "Stream") and module.is_initialized() else None


def has_held_tensors(device: torch.device) -> bool:
    """`init` starts the accelerator even for a program that never uses it."""
    if device not in _have_held_tensors and torch.get_device_module(device).memory_reserved(device):
        _have_held_tensors.add(device)
    return device in _have_held_tensors


def for_received(kind: str, accelerator: Callable[[], torch.device]) -> torch.device:
    """The device for a tensor that a peer sent from a device of type `kind`."""
    return own if kind != "cpu" and (own := accelerator()).type == kind else CPU
