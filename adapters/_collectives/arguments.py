"""Checking the arguments of a call, other than its value and its group."""

from collections.abc import Sequence
from typing import Any

from .._arguments import as_integer
from .._communicator.ranks import read_rank
from .._errors import InvalidGroupError, show_group
from .._transport.link import TAGS
from ..torch.arguments import BitwiseOp
from ..torch.arguments import read_op as read_torch_op

_OPS = {op: op for op in ("sum", "mean", "min", "max", "prod")} | {
    "avg": "mean",
    "average": "mean",
    "product": "prod",
}


def read_op(op: object) -> str:
    if isinstance(op, BitwiseOp):
        return op.value
    if type(op) is str and op in _OPS:
        return _OPS[op]
    name = op if isinstance(op, str) else read_torch_op(op)
    if name is None or name.strip().lower() not in _OPS:
        raise ValueError(f"op must be 'sum', 'mean', 'min', 'max' or 'prod', got {name or op!r}")
    return _OPS[name.strip().lower()]


def read_root(rank: Any, what: str, ranks: Sequence[int]) -> int:
    """The position in the group of a world rank. None means the first."""
    if rank is None:
        return 0
    number = read_rank(rank, what)
    if number not in ranks:
        raise InvalidGroupError(f"{what} must be a world rank in the group {show_group(ranks)}, got {number}")
    return ranks.index(number)


def read_peer(rank: Any, what: str, size: int) -> int:
    number = read_rank(rank, what)
    if number >= size:
        raise InvalidGroupError(f"{what} must be one of this job's ranks, 0 to {size - 1}, got {number}")
    return number


def read_tag(tag: Any) -> int:
    number = as_integer(tag)
    if number is None or number not in TAGS:
        error = TypeError if number is None else ValueError
        raise error(f"tag must be an integer from 0 to {TAGS[-1]}, got {tag!r}")
    return number
