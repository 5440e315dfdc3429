"""Groups never leak."""

import pytest
import torch

import rankgroup as rg
from rankgroup._job import current
from rankgroup._testing.rank import sync

from ..matrix import NATURAL
from ..natives import native_sum
from ..oracle import assert_usable
from ..resources import assert_flat, held


def cycle(times):
    for turn in range(times):
        group = rg.Group([[2, 1], [0, 2], [1, 0]][turn % 3])
        if group.is_member:
            assert rg.all_reduce(torch.ones(1), group=group, async_op=True).wait().item() == 2
            if turn % 10 == 0:
                assert native_sum(group.native, 1.0) == 2
            group.free()


@pytest.mark.ranks(3, launchers=NATURAL, restart=True, timeout=600)
@pytest.mark.parametrize("cycles", [60, pytest.param(1000, marks=pytest.mark.soak)])
def test_making_using_and_freeing_leaves_nothing(cycles):
    cycle(12 if cycles < 100 else 300)  # until the allocator has settled on its arenas
    for _ in range(2 * cycles):  # to fill PyTorch's own recorder, a ring of 2,000
        rg.barrier(async_op=True).wait()
    before = held()
    cycle(cycles)
    after = held()
    print(f"rank {rg.rank()}: {before} -> {after}")
    assert_flat(before, after, memory=3 << 20)


@pytest.mark.ranks(3, launchers=NATURAL, init=None)
def test_init_and_shutdown_leave_nothing():
    counts = []
    for _ in range(4):
        rg.init()
        cycle(3)
        rg.barrier(group=[0, 1])  # one that is never freed
        counts.append(held()[:3])
        rg.shutdown()
    assert counts[1] == counts[3]


@pytest.mark.ranks(3, launchers=NATURAL, restart=True)
def test_asking_ten_thousand_times_makes_one_native_group():
    backend, made = current.job().backend, []
    make = backend.make
    backend.make = lambda blueprint, seconds: made.append(blueprint.members) or make(blueprint, seconds)
    sync()
    if rg.rank() > 0:
        natives = [rg.Group([[1, 2], [2, 1]][turn % 2]).native for turn in range(10_000)]
        assert all(native is natives[0] for native in natives)
        assert_usable([2, 1])
        assert made == [(1, 2)]
