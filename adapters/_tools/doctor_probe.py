"""The program that the doctor launches."""

from __future__ import annotations

import warnings

import torch

from .._api import collectives, current, lifecycle, point_to_point
from .._collectives.channel import STAGING_WARNING
from .._transport.limits import Limits
from .doctor import OBSTACLE, SHARES_MEMORY, STAGED, SUCCESS

if __name__ == "__main__":
    lifecycle.init(timeout=30)
    rank, size = lifecycle.rank(), lifecycle.world_size()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        total = collectives.all_reduce(torch.ones(Limits().large_to_stage // 4, device=lifecycle.device()))
    if any(STAGING_WARNING in str(each.message) for each in caught):
        print(STAGED, flush=True)
    if connection := current.job().communicators.connection_of(tuple(range(size))):
        if connection.shared_memory:
            print(SHARES_MEMORY, flush=True)
        elif connection.obstacle_to_sharing:
            print(f"{OBSTACLE}on rank {rank} {connection.obstacle_to_sharing};", flush=True)
    before = point_to_point.send_recv(rank, (rank + 1) % size, (rank - 1) % size)
    if collectives.all_reduce(total.eq(size).all().item() and before == (rank - 1) % size, "min"):
        print(SUCCESS.format(backend=lifecycle.backend(), size=size), flush=True)
