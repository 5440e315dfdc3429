"""Values above 2 GiB, where Horovod aborts and MPI's counts overflow. Small chunks stand in for them elsewhere."""

import pytest
import torch

import rankgroup as rg

from ..matrix import NATURAL

pytestmark = [pytest.mark.soak, pytest.mark.ranks(2, launchers=NATURAL, timeout=600, init={"timeout": 300})]

COUNT = (1 << 29) + 12345  # of int32
STEP = 1 << 24


def counting(factor):
    return torch.arange(COUNT, dtype=torch.int32).mul_(factor)


def assert_counts(tensor, factor, first=0, count=COUNT):
    assert tensor.shape == (count,)
    for index, part in enumerate(tensor.split(STEP)):
        start = first + index * STEP
        assert torch.equal(part, torch.arange(start, start + len(part), dtype=torch.int32) * factor), start


def test_a_message():
    if rg.rank() == 0:
        rg.send({"huge": counting(3)}, 1)
    else:
        assert_counts(rg.recv(0)["huge"], 3)


def test_reductions():
    mine = counting(rg.rank() + 1)
    assert_counts(rg.all_reduce(mine), 3)
    sizes = [COUNT - 5, 5]
    assert_counts(rg.reduce_scatter(mine, sizes=sizes), 3, rg.rank() * sizes[0], sizes[rg.rank()])
    assert_counts(rg.all_reduce_(mine, "max"), 2)


def test_moves():
    mine = counting(rg.rank() + 1)
    assert_counts(rg.broadcast(mine, 1), 2)
    assert_counts(rg.all_gather(None if rg.rank() else mine)[0], 1)
    assert_counts(rg.all_to_all([mine, None] if rg.rank() else [None, mine])[1 - rg.rank()], 2 - rg.rank())
    assert_counts(rg.broadcast_(mine, 0), 1)
