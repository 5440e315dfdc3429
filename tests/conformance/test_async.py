import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rankgroup as rg
from rankgroup._testing.rank import sync

from ..matrix import STATIC
from ..oracle import BULK, assert_same, assert_usable, my_groups, reduced, sample

pytestmark = pytest.mark.ranks(1, 3, 4, groups=STATIC)


def test_every_collective_and_waiting_in_any_order():
    pending = []
    for ranks in my_groups():
        options, position = {"group": ranks, "async_op": True}, ranks.index(rg.rank())
        inputs = [sample(rank, (12,)) for rank in ranks]
        mine, total = inputs[position], reduced(inputs, "sum")
        pending += [
            (rg.all_reduce(mine.repeat(BULK // 12), **options), total.repeat(BULK // 12)),
            (rg.reduce(mine, **options), None if position else total),
            (rg.reduce_scatter(mine, **options), total.chunk(len(ranks))[position]),
            (rg.broadcast(mine, **options), inputs[0]),
            (rg.all_gather(mine, **options), inputs),
            (rg.gather(mine, **options), None if position else inputs),
            (rg.scatter(inputs, **options), mine),
            (rg.all_to_all([mine] * len(ranks), **options), inputs),
            (rg.barrier(**options), None),
            (rg.all_reduce_(mine.clone(), **options), total),
            (rg.broadcast_(mine.clone(), **options), inputs[0]),
        ]
    for work, expected in pending[:: -1 if rg.rank() % 2 else 1]:
        assert isinstance(work, rg.Work)
        assert_same(work.wait(), expected)
        assert work.done()
        assert work.wait() is work.wait()


def test_calls_match_by_order_whether_async_or_not():
    results = [rg.all_reduce(10**turn, async_op=(turn + rg.rank()) % 3 > 0) for turn in range(7)]
    values = [each.wait() if isinstance(each, rg.Work) else each for each in results]
    assert values == [10**turn * rg.world_size() for turn in range(7)]


def test_a_call_advances_while_the_caller_computes():
    work = rg.all_reduce(torch.ones(BULK), async_op=True)
    deadline = time.monotonic() + 30
    while not work.done():
        assert time.monotonic() < deadline
        torch.ones(100, 100) @ torch.ones(100, 100)
    assert_same(work.wait(), torch.ones(BULK) * rg.world_size())


@pytest.mark.ranks(4)
def test_a_dropped_call_completes():
    if rg.rank() == 0:
        rg.all_reduce(torch.ones(BULK), async_op=True)
        gc.collect()
    sync()
    if rg.rank() > 0:
        assert_same(rg.all_reduce(torch.ones(BULK)), torch.ones(BULK) * 4)
    sync()  # rank 0 has not been back in the library


@pytest.mark.ranks(4)
def test_an_error_comes_from_wait_and_spares_the_next_call():
    bad, good = rg.all_reduce(torch.ones(rg.rank()), async_op=True), rg.all_reduce(1, async_op=True)
    assert good.wait() == 4
    assert bad.done()
    with pytest.raises(rg.MismatchError):
        bad.wait()


OVERLAPPING = [[0, 1], [1, 2], [0, 2], [3, 0, 1], [2, 3, 1]]


@pytest.mark.ranks(4, restart=True)
def test_new_groups_may_be_started_in_any_order():
    mine = [ranks for ranks in OVERLAPPING if rg.rank() in ranks][:: -1 if rg.rank() % 2 else 1]
    works = [rg.all_gather(rg.rank(), group=ranks, async_op=True) for ranks in mine]
    assert [work.wait() for work in works] == mine


@pytest.mark.ranks(4, restart=True)
def test_different_groups_from_different_threads():
    def use(ranks):
        for turn in range(6):
            count = BULK // 4 if turn % 3 == 0 else 3
            expected = reduced([sample(rank + turn, (count,)) for rank in ranks], "sum")
            assert_same(rg.all_reduce(sample(rg.rank() + turn, (count,)), group=ranks), expected)
            if turn == 2:
                rg.Group(ranks).free()

    with ThreadPoolExecutor(len(OVERLAPPING)) as pool:
        list(pool.map(use, [ranks for ranks in OVERLAPPING if rg.rank() in ranks]))
    assert_usable()
