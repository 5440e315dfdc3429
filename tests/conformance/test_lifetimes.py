"""Groups never leak."""

import threading

import pytest
import torch

import rankgroup as rg
from rankgroup._job import current
from rankgroup._testing.rank import sync

from ..matrix import NATURAL
from ..natives import native_sum
from ..oracle import assert_usable
from ..resources import MOST_LANES_AT_ONCE, assert_flat, held

BYTES_A_GROUP = {"torch": 1024, "horovod": 256, "mpi": 64}  # torch and Horovod keep a little of every group themselves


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
    if cycles >= 1000:  # and so PyTorch's ring is full
        assert (after.heap - before.heap) / (cycles * 2 / 3) < BYTES_A_GROUP[rg.backend()]


@pytest.mark.ranks(3, launchers=NATURAL)
def test_async_calls_start_no_thread_each():
    """torch leaks a little for every thread that has called Gloo."""
    seen = set()
    for _ in range(100):
        work = rg.barrier(async_op=True)
        seen |= {thread for thread in threading.enumerate() if thread.name == "rankgroup-lane"}
        work.wait()
    assert 0 < len(seen) <= MOST_LANES_AT_ONCE


@pytest.mark.soak
@pytest.mark.ranks(3, launchers=NATURAL, timeout=600)
def test_async_calls_leave_nothing_on_the_heap():
    sizes = []
    for _ in range(2):  # the first fills the recorders
        for _ in range(2500):
            rg.barrier(async_op=True).wait()
        sizes.append(held().heap)
    assert sizes[1] - sizes[0] < 2500 * 32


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
