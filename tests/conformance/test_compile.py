"""Calls inside a compiled function are graph breaks, with the same results and gradients."""

import pytest
import torch

import rankgroup as rg

from ..matrix import NATURAL
from ..oracle import assert_same, sample

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")  # Dynamo's own


def step(x):
    size, rank = rg.world_size(), rg.rank()
    pending = rg.all_gather(x * 2, dim=0, async_op=True)
    total = rg.all_reduce({"x": x + 1, "count": 1})
    ranks = rg.Group.world()
    moved = rg.redistribute(x, rg.Layout(ranks, rg.Shard(0)), rg.Layout(ranks, rg.Replicate()))
    mine = x.detach() + 3
    rg.all_reduce_(mine)
    before = rg.send_recv(x.detach(), (rank + 1) % size, (rank - 1) % size)
    return (total["x"] * mine + before).sum() * total["count"] + (pending.wait() * moved).sum()


@pytest.mark.ranks(1)
def test_alone():
    check_a_compiled_step()


@pytest.mark.soak
@pytest.mark.ranks(4, launchers=NATURAL)
def test_on_every_backend():
    check_a_compiled_step()


def check_a_compiled_step():
    compiled = torch.compile(step, backend="aot_eager")
    for seed in range(2):
        inputs = [sample(seed + rg.rank(), (3,)).requires_grad_() for _ in range(2)]
        results = [step(inputs[0]), compiled(inputs[1])]
        for result in results:
            result.backward()
        assert_same([results[1], inputs[1].grad], [results[0], inputs[0].grad])
