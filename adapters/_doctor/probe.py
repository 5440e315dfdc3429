"""The program that the doctor launches."""

from __future__ import annotations

import torch

from .._api import collectives, lifecycle, point_to_point
from .examination import SUCCESS

if __name__ == "__main__":
    lifecycle.init(timeout=30)
    rank, size = lifecycle.rank(), lifecycle.world_size()
    total = collectives.all_reduce(torch.ones(1 << 17, device=lifecycle.device()))
    before = point_to_point.send_recv(rank, (rank + 1) % size, (rank - 1) % size)
    if collectives.all_reduce(total.eq(size).all().item() and before == (rank - 1) % size, "min"):
        print(SUCCESS.format(backend=lifecycle.backend(), size=size), flush=True)
