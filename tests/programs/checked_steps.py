"""Random calls whose every result is checked, for the programs that inject faults."""

import random

import torch

import rankgroup as rg


def step(number, group, subgroup):
    """Every element differs from what the same buffers held before, so an old value, or half of one, cannot pass."""
    rng, me, size = random.Random(number), group.rank, group.size
    base = torch.arange(rng.choice([1, 30_000, 500_000]), dtype=torch.float64) + number
    match rng.randrange(6):
        case 0:
            assert torch.equal(rg.all_reduce_(base + me, group=group), size * base + sum(range(size)))
        case 1:
            assert torch.equal(rg.all_gather(base + me, dim=0, group=group), torch.cat([base + i for i in range(size)]))
        case 2:
            assert torch.equal(rg.broadcast_(base + me, group.ranks[number % size], group=group), base + number % size)
        case 3:
            received = rg.all_to_all([base + me + peer for peer in range(size)], group=group)
            assert torch.equal(torch.stack(received), base + me + torch.arange(size)[:, None])
        case 4:
            after, before = (me + 1) % size, (me - 1) % size
            assert torch.equal(rg.send_recv(base + me, group.ranks[after], group.ranks[before]), base + before)
        case 5 if subgroup and subgroup.is_member:
            assert torch.equal(rg.all_reduce(base, group=subgroup), subgroup.size * base)
            subgroup.free()
