"""A job without a launcher: `python examples/spawn.py [--ranks 4] [--start-method fork]`."""

import argparse
import socket

import torch
import torch.multiprocessing as mp

import rankgroup as rg


def worker(rank: int, world_size: int, address: str) -> None:
    rg.init(rank=rank, world_size=world_size, address=address)
    x = torch.tensor([rank + 1.0])
    same_parity = range(rank % 2, world_size, 2)
    sums = rg.all_reduce(x, group=same_parity).item(), rg.all_reduce(x).item()
    lines = rg.gather(f"rank {rank} of {rg.world_size()}: every other rank -> {sums[0]:g}, world -> {sums[1]:g}")
    if rank == 0:
        print("\n".join(lines))


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Sum over ranks that this program starts itself.")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--start-method", choices=mp.get_all_start_methods(), default="spawn")
    options = parser.parse_args()
    mp.start_processes(worker, (options.ranks, free_address()), options.ranks, start_method=options.start_method)
