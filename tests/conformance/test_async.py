import gc
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rankgroup as rg

from ..internals import sync
from ..matrix import STATIC
from ..oracle import BULK, assert_same, assert_usable, my_groups, reduced, sample

pytestmark = [pytest.mark.ranks(1, 3, 4, groups=STATIC), pytest.mark.transport]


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


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "negative view": lambda x: (-x)._neg_view(),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_later_call_sees_what_an_async_in_place_call_writes(layout):
    def own():
        return LAYOUTS[layout](torch.full((4, 2, 2, 2), rg.rank() + 1.0))

    replicated = rg.Layout(range(4), rg.Replicate())
    later_calls = [
        (lambda x: rg.all_reduce_(x, async_op=True), 4),
        (lambda x: rg.all_reduce_([x[:3], x[1:]], async_op=True), 4),
        (lambda x: rg.broadcast_(x, 3, async_op=True), 1),
        (lambda x: rg.all_reduce(x, async_op=True), 4),
        (lambda x: rg.reduce_scatter(x, dim=1, sizes=[1, 0, 0, 1], async_op=True), 4),
        (lambda x: rg.broadcast(x, 3, async_op=True), 1),
        (lambda x: rg.all_gather(x, dim=0, async_op=True), 1),
        (lambda x: rg.all_to_all([x] * 4, async_op=True), 1),
        (lambda x: rg.redistribute(x, replicated, replicated, async_op=True), 1),
    ]
    if rg.rank() == 0:
        sync()  # so the others have made all their calls before any can run
    works = []
    for call, _ in later_calls:
        rg.broadcast_(x := own(), async_op=True)
        works.append(call(x))
    if rg.rank() > 0:
        sync()
    for work, (_, expected) in zip(works, later_calls, strict=True):
        result = work.wait()
        assert all(each.eq(expected).all() for each in (result if isinstance(result, list) else [result]))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dropped", ["before it fails", "afterwards"])
def test_an_error_that_nobody_waits_for_becomes_a_warning(dropped):
    with pytest.warns(RuntimeWarning, match="MismatchError: all_reduce_ #.* disagree on value") as caught:  # noqa: PT031
        work = rg.all_reduce_(torch.ones(1 + rg.rank()), async_op=True)
        if dropped == "before it fails":
            work = None
        assert_usable()
        del work
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.ranks(4)
def test_an_error_that_the_program_gets_is_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(rg.MismatchError):
            rg.all_reduce(torch.ones(1 + rg.rank()), async_op=True).wait()
        with pytest.raises(TypeError if rg.rank() else rg.MismatchError):
            rg.all_reduce("text" if rg.rank() else 1)
        assert_usable()
        gc.collect()
    assert caught == []


@pytest.mark.ranks(4, restart=True)
def test_a_failed_call_lets_go_of_its_input():
    def check(call, error):
        x = torch.ones(BULK + rg.rank())
        reference, work = weakref.ref(x), call(x)
        del x
        with pytest.raises(error):
            work.wait()
        assert reference() is None  # with the Work and its error still alive, and without a collection

    for collective in (rg.all_reduce, rg.all_reduce_, rg.broadcast_, rg.reduce_scatter):
        check(lambda x, collective=collective: collective(x, async_op=True), rg.MismatchError)
    if rg.rank() == 1:
        check(lambda x: rg.all_gather(x, group=[1, 2], timeout=0.05, async_op=True), rg.PeerTimeoutError)
        check(lambda x: rg.send(x, 2, timeout=0.05, async_op=True), rg.PeerTimeoutError)
    sync()
