"""The options of Gloo's and NCCL's collectives. They have no timeout, since deadlines are kept above the transport."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist

from .._waiting import FOREVER

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


@functools.cache
def all_to_all_options() -> Any:
    return _without_timeout(dist.AllToAllOptions())


@functools.cache
def all_reduce_options(op: str) -> Any:
    options = _without_timeout(dist.AllreduceOptions())
    options.reduceOp = _OPS[op]
    return options


def broadcast_options(root: int) -> Any:
    options = _without_timeout(dist.BroadcastOptions())
    options.rootRank = root
    return options


def _without_timeout(options: Any) -> Any:
    options.timeout = FOREVER
    return options
