"""A deadlock, and what rankgroup says about it. The job fails on purpose.

RANKGROUP_TRACE_DIR=traces torchrun --nproc-per-node 3 examples/stuck_job.py
rankgroup trace traces
"""

import torch

import rankgroup as rg

rg.init()
pair = rg.Group([1, 2])

for step in range(5):
    loss = torch.tensor([1.0 / (step + 1)])
    # The bug: a condition that differs between the members of a group.
    if pair.is_member and (step < 3 or rg.rank() == 2):
        rg.barrier(group=pair)
    rg.all_reduce(loss, "mean", timeout=2)
