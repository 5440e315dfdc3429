"""Sum over groups of ranks. This file runs unchanged, with the same results, under every launcher:

python examples/group_all_reduce.py
torchrun --nproc-per-node 4 examples/group_all_reduce.py
mpirun -np 4 python examples/group_all_reduce.py
horovodrun -np 4 --gloo python examples/group_all_reduce.py --static
"""

import argparse

import torch

import rankgroup as rg

GROUPS = [[0, 2], [3, 1], [1, 2, 3]]

parser = argparse.ArgumentParser(description="Sum over groups of ranks.")
parser.add_argument("--static", action="store_true", help="declare the groups to init (needs 4 ranks)")
rg.init(groups=GROUPS if parser.parse_args().static else None)

x = torch.tensor([rg.rank() + 1.0])
results = []
for ranks in GROUPS:
    if max(ranks) < rg.world_size() and rg.rank() in ranks:  # only members need to make the call
        results.append(f"{ranks} -> {rg.all_reduce(x, group=ranks).item():g}")
results.append(f"world -> {rg.all_reduce(x).item():g}")

lines = rg.gather(f"rank {rg.rank()} holds {x.item():g}: {', '.join(results)}")
if rg.rank() == 0:
    print("\n".join([f"backend: {rg.backend()}", *lines]))
