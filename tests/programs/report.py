"""Prints which job this process has joined."""

import os

import rankgroup as rg

rg.init(timeout=60)
line = f"rank {rg.rank()}: size {rg.world_size()}, sum {rg.all_reduce(1)}, {rg.backend()}, local size {rg.local_size()}"
os.write(1, f"{line}\n".encode())
