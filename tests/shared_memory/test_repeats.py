"""A repeated call runs in the compiled code. Whatever then differs, it still gives the right result."""

import ctypes
import gc
import random
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import rankgroup as rg

from ..conformance.test_interrupts import interrupt_at
from ..internals import current, plans, polled, sync
from ..oracle import assert_same, assert_usable, reduced, sample
from ..resources import python_calls
from ..steps import NAMES, Step, plan, start

pytestmark = [pytest.mark.ranks(4, launchers=["torchrun"]), pytest.mark.shared_memory]

ORDER = [2, 0, 3, 1]


def learn(call):
    plans.clear()
    for _ in range(3):
        call()


def is_compiled(call):
    """An attempt may run out of time, but then too nothing is worked out again."""
    return not {"compile", "_prepare"} & {*python_calls(call)}


@pytest.mark.parametrize("name", NAMES[:-1])
@pytest.mark.parametrize("length", [4, 100_000])
def test_each_collective(name, length):
    me, leaves = rg.rank(), [(length, torch.float32), (8, torch.int16)]
    is_lone = name in ("all_gather", "gather", "all_to_all")  # whose result is a list of the values

    def step(turn, **changes):
        return Step(name, ORDER, 3, "max", leaves, 3 * turn, set(), **changes)

    for turn in range(6):  # with other data, and by other paths on different ranks
        if (turn, me) == (4, 1):
            plans.clear()
        start(step(turn)._replace(async_on={0, turn % 4} if turn > 2 else set()), me)()
    start(step(6, wrong=2), me)()
    start(step(7)._replace(salt=1), me)()  # the ragged values get other lengths
    arguments, options, _ = plan(step(8), me)
    if is_lone:
        arguments[0] = [each[0] for each in arguments[0]] if name == "all_to_all" else arguments[0][0]
    learn(call := lambda: getattr(rg, name)(*arguments, **options, group=ORDER))
    assert is_compiled(call)


@pytest.mark.parametrize("length", [3, 100_000])
@pytest.mark.parametrize("is_async", [False, True])
def test_gathers_and_all_to_all_when_one_member_changes(length, is_async):
    def value(turn, sender, receiver=0):
        if sender == 1 and turn in (4, 9, 13):
            return {4: sample(0, (length + 1,)), 9: "text", 13: sample(0, (length,), torch.int32)}[turn]
        x = sample(100 * turn + 4 * sender + receiver, (length,))
        return torch.stack([x, x], 1)[:, 0] if (turn, sender) == (3, 2) else x

    def result(call):
        return call.wait() if is_async else call

    me, options = rg.rank(), {"group": ORDER, "async_op": is_async}
    for turn in range(17):
        everyones = [value(turn, rank) for rank in ORDER]
        assert_same(result(rg.all_gather(value(turn, me), **options)), everyones)
        assert_same(result(rg.gather(value(turn, me), 3, **options)), everyones if me == 3 else None)
        assert_same(result(rg.broadcast(value(turn, me), 1, **options)), value(turn, 1))
        arrived = result(rg.all_to_all([value(turn, me, rank) for rank in ORDER], **options))
        assert_same(arrived, [value(turn, rank, me) for rank in ORDER])


def test_a_peer_that_starts_to_require_grad():
    for turn in range(8):
        x = torch.full((2,), rg.rank() + 1.0, requires_grad=turn in (3, 4, 5, 6) and rg.rank() == 2)
        total, everyones, on_root = rg.all_reduce(x), rg.all_gather(x), rg.reduce(x.detach(), 1)
        assert (total.tolist(), total.requires_grad) == ([10, 10], turn in (3, 4, 5, 6))
        assert_same(on_root, torch.full((2,), 10.0) if rg.rank() == 1 else None)
        if total.requires_grad:
            (total.sum() + everyones[2].sum()).backward()
            assert rg.rank() != 2 or x.grad.tolist() == [8, 8]


def test_results_share_no_memory_and_inputs_may_overlap():
    x = torch.arange(6.0) + rg.rank()
    results = [rg.all_reduce([x[:4], x[2:]]) for _ in range(5)]
    assert len({each.data_ptr() for result in results for each in result}) == 10
    assert_same(results[-1], [4 * torch.arange(4.0) + 6, 4 * torch.arange(2.0, 6) + 6])
    learn(lambda: rg.all_reduce_([torch.ones(4), torch.ones(4)]))
    for _ in range(4):
        y = torch.ones(6)
        rg.all_reduce_([y[:4], y[2:]])
        assert y.tolist() == [4] * 6


def test_arguments_that_are_tensors_count_by_their_elements():
    me, peer = rg.rank(), torch.tensor(rg.rank() ^ 1)
    for root in (0, 0, 0, 0, 1):
        assert rg.broadcast_(torch.tensor([me]), src=torch.tensor(root)) == root
        order = torch.tensor(ORDER).roll(root)
        assert torch.cat(rg.all_gather(torch.tensor([me]), group=order)).tolist() == order.tolist()
        assert rg.send_recv(torch.full((4,), 7), peer, peer).tolist() == [7] * 4


@pytest.mark.parametrize("is_async", [False, True])
def test_no_tensor_waits_for_the_collector(is_async):
    gc.disable()
    try:
        for _ in range(5):
            time.sleep(0.01 * (rg.rank() == 0))  # so that the others' attempts run out
            result = rg.all_reduce(x := torch.ones(2), async_op=is_async)
            references = [weakref.ref(each) for each in (x, result.wait() if is_async else result)]
            del x, result
            assert polled(lambda references=references: all(each() is None for each in references))(30)
    finally:
        gc.enable()


def test_it_is_numbered_and_recorded_at_its_line():
    x = torch.ones(2)
    learn(lambda: rg.all_reduce_(x))
    for _ in range(2):
        rg.all_reduce_(x)
    *_, earlier, latest = current.job().communicators.recorder.recent()
    assert (latest.name, latest.state, latest.number) == ("all_reduce_", "completed", earlier.number + 1)
    assert (latest.site.file, latest.site.line) == (__file__, sys._getframe().f_lineno - 3)
    assert earlier.ended <= latest.began <= latest.met <= latest.ended <= time.monotonic()


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_late_peer_is_named_and_the_tensor_is_then_left_alone(is_async):
    x = torch.ones(100_000)
    learn(lambda: (sync(), rg.all_reduce_(x.fill_(1), timeout=1)))
    if rg.rank() != 3:
        with pytest.raises(rg.PeerTimeoutError, match=r"all_reduce_ #.* rank 3 is outside"):  # noqa: PT012
            result = rg.all_reduce_(x.fill_(1), timeout=1, async_op=is_async)
            result.wait()
    sync()
    if rg.rank() == 3:
        with pytest.raises(rg.Error):
            rg.all_reduce_(x, timeout=1)
    sync()
    assert rg.rank() == 3 or x.eq(1).all()


def test_async_calls_end_while_python_holds_the_gil():
    xs, holding_gil = [torch.ones(300_000) for _ in range(3)], ctypes.PyDLL(None)
    learn(lambda: rg.all_reduce_(xs[0]))
    ends = [ctypes.c_float.from_address(x.fill_(1).data_ptr() + x.nbytes - 4) for x in xs]
    interval = sys.getswitchinterval()
    sync()
    works = [rg.all_reduce_(x, async_op=True) for x in xs]
    sys.setswitchinterval(100)
    try:
        for _ in range(30_000):
            if has_ended := all(end.value == 4 for end in ends):
                break
            holding_gil.usleep(1000)
    finally:
        sys.setswitchinterval(interval)
    assert has_ended
    assert all(work.wait().eq(4).all() for work in works)


def test_async_calls_after_one_that_differs():
    learn(lambda: (rg.all_gather(torch.ones(2)), rg.all_reduce(torch.ones(2))))
    if rg.rank() == 0:
        sync()  # so that the others have launched all of theirs
    works = [rg.all_reduce(torch.ones(2), async_op=True), rg.all_gather(torch.ones(2 + (not rg.rank())), async_op=True)]
    works += [rg.all_reduce(torch.full((2,), float(turn)), async_op=True) for turn in range(3)]
    if rg.rank():
        sync()
    assert [*map(len, works[1].wait())] == [3, 2, 2, 2]
    assert [works[turn].wait()[0] for turn in (4, 3, 2, 0)] == [8, 4, 0, 4]


def test_a_tensor_that_gets_other_memory_while_its_call_is_pending():
    x = torch.ones(1_000_000)
    learn(lambda: rg.all_reduce(x))
    if rg.rank() == 0:
        sync()
    work = rg.all_reduce(x, async_op=True)
    x.data = torch.zeros(1)
    torch.zeros(1_000_000)  # it would take the freed memory
    if rg.rank():
        sync()
    assert work.wait().eq(4).all()


def test_a_group_that_is_freed_and_used_again():
    group, x = rg.Group(ORDER[:3]), torch.ones(2)
    for _ in range(2):
        learn(lambda: rg.all_reduce(x, group=group))
        group.free()
        assert rg.all_reduce(x, group=group)[0] == (3 if group.is_member else 1)
    assert_usable()


@pytest.mark.ranks(4, launchers=["mpirun"], restart=True)
def test_torchs_calls_with_an_input_inside_the_output():
    group, me = rg.as_process_group(), rg.rank()
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    for turn in range(10):
        whole, everyones = torch.empty(4, 5), [sample(4 * turn + rank, (5,)) for rank in range(4)]
        own = whole[me].copy_(everyones[me]) if turn % 2 or me == 1 else everyones[me].clone()
        gather(whole.view(-1), own, group=group)
        assert_same([*whole], everyones)
        dist.all_reduce(counts := torch.tensor([me + turn]), dist.ReduceOp.AVG, group)
        dist.all_reduce(own, group=group, async_op=True).wait()
        assert_same([own, counts.item()], [reduced(everyones, "sum"), turn + 1])
    assert is_compiled(lambda: dist.all_reduce(own, group=group))


def exchange_messages(turns):
    """Mostly like the one before, and sometimes not."""
    rng, me = random.Random(0), rg.rank()
    after, before, size = (me + 1) % 4, (me - 1) % 4, 1
    for turn in range(turns):
        size = rng.choice([1, 7, 65_536, 300_000, 600_000]) if rng.random() < 0.2 else size
        is_text, is_late, has_other_tag = (rng.random() < 0.05 for _ in range(3))
        sent, expected = ("text" if is_text and r == 1 else sample(turn + r, (size,)) for r in (me, before))
        others = [rg.recv(before, tag=1, async_op=True)] if has_other_tag else []
        others += [rg.send(turn, after, tag=1, async_op=True)] if has_other_tag else []
        if is_late and me == 2:
            time.sleep(0.01)
        if turn % 3:
            assert_same(rg.send_recv(sent, after, before), expected)
        else:
            assert_same([rg.send(sent, after), rg.recv(before)][1] if me % 2 else rg.recv(before), expected)
            me % 2 or rg.send(sent, after)
        assert [each.wait() for each in others] == [turn, None] * has_other_tag
    return turns


def test_messages():
    exchange_messages(120)
    x, peer = torch.ones(3), rg.rank() ^ 1
    learn(call := lambda: rg.send_recv(x, peer, peer))
    assert sum(is_compiled(call) for _ in range(200))  # a send whose peer is late starts again
    sends = [each for each in current.job().communicators.recorder.recent() if each.name == "send"][-2:]
    assert sends[1].number == sends[0].number + 1


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.soak)])
@pytest.mark.parametrize("length", [2, 3], ids=["a late peer", "a peer with another length"])
def test_after_an_interrupt_anywhere_the_group_works_or_is_broken_for_both(length, stride):
    def gather(value):
        return [
            each[0].item() for each in rg.all_gather(torch.full((length if me and value else 2,), value), group=pair)
        ]

    me, pair, outcomes = rg.rank(), rg.Group([0, 1]), []
    for point in range(0, 130 if me < 2 else 0, stride):
        learn(lambda: gather(0))
        try:
            interrupt_at(point, lambda: gather(1)) if me == 0 else time.sleep(0.005)
            while (values := gather(2)) != [2, 2]:  # rank 0's first call may or may not have been made
                assert (me, values) == (1, [1, 2])
            outcomes.append("works")
        except (rg.PeerFailedError, rg.GroupBrokenError) as error:
            assert "rank 0 raised KeyboardInterrupt" in str(error)  # noqa: PT017
            outcomes.append("broken")
            assert pair.recover() == pair
    first, second, *_ = sync(outcomes)
    assert (first, {*first}) == (second, {"works", "broken"})
