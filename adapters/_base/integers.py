"""Reading arguments that must be integers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def as_integer(candidate: Any) -> int | None:
    """Python's, NumPy's and torch's integers, but none of their bools."""
    if type(candidate) is int:
        return candidate
    if isinstance(candidate, bool | np.bool_) or getattr(candidate, "dtype", None) is torch.bool:
        return None
    try:
        return operator.index(candidate)
    except TypeError:
        return None


def read_dim(dim: Any) -> int:
    number = as_integer(dim)
    if number is None:
        raise TypeError(f"dim must be an integer, got {dim!r}")
    return number


def check_dim(dim: int, shape: Sequence[int]) -> None:
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must be from {-len(shape)} to {len(shape) - 1} for shape {list(shape)}, got {dim}")
