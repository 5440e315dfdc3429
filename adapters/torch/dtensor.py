"""Reading DTensors. They are known by their attributes, so that a program without any never imports their module."""

import sys
from typing import Any

import torch

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_dtensor(tensor: torch.Tensor) -> bool:
    return type(tensor) not in _ORDINARY and hasattr(tensor, "to_local") and hasattr(tensor, "placements")


def split_factor(placement: Any) -> int | None:
    """Into how many parts other axes have already cut the dim of a strided shard. None for any other placement."""
    return int(placement.split_factor) if hasattr(placement, "split_factor") else None


def local_tensor(tensor: Any, *, is_tracked: bool) -> torch.Tensor:
    """This rank's piece, in the DTensor's own memory. If `is_tracked`, its gradient goes on to the DTensor."""
    if is_tracked:
        # Each addend gets the whole gradient. Left to itself, DTensor would take those for addends too.
        replicate = sys.modules["torch.distributed.tensor"].Replicate()
        piece = tensor.to_local(grad_placements=[replicate if p.is_partial() else p for p in tensor.placements])
    else:
        with torch.no_grad():
            piece = tensor.to_local()
    if hasattr(piece, "trigger_wait"):  # the result of one of DTensor's own collectives, which may still be running
        piece = piece.clone() if is_tracked else piece.wait()
    local: torch.Tensor = piece
    return local
