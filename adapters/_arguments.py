"""Reading arguments that must be integers or flags."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

MAX_RANKS = 1 << 20
"""A longer list of ranks is a mistake. Reading stops there, so that `range(10**10)` cannot exhaust memory."""

_FLAG_WORDS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0", ""], False)


def read_flag(flag: Any, what: str, choices: str = "True or False") -> bool:
    """A string, as from a config file or the environment, is read by its meaning: "false" is False."""
    if not isinstance(flag, str):
        return bool(flag)
    if (meaning := _FLAG_WORDS.get(flag.strip().lower())) is None:
        raise ValueError(f"{what} must be {choices}, got {flag!r}")
    return meaning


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
