"""send, recv and send_recv."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import rankgroup as rg
from rankgroup._values.encoding import encode

from ..internals import LIMITS, communicator_of, current, current_limits, sync, with_limits
from ..matrix import STATIC
from ..oracle import BULK, DTYPES, Pair, Record, assert_same, assert_usable, noise, rankgroup_trace, sample, tiny_limits

pytestmark = [pytest.mark.ranks(1, 4), pytest.mark.basic, pytest.mark.tensors]


def neighbours():
    """The next rank and the previous one."""
    return (rg.rank() + 1) % rg.world_size(), (rg.rank() - 1) % rg.world_size()


def check_ring(make):
    after, before = neighbours()
    assert_same(rg.send_recv(make(rg.rank()), after, before), make(before))


@pytest.mark.ranks(1, 3, 4, groups=STATIC)
def test_any_value_arrives_whole():
    check_ring(lambda rank: [noise(rank, (rank, 3), dtype) for dtype in DTYPES])
    check_ring(lambda rank: {"b": Record(np.arange(rank + 1.0), Pair(None, b"\0" * rank)), "a": ("é", 2**70, {rank})})
    check_ring(lambda rank: [sample(rank, (BULK,)), sample(rank, ()), sample(rank, (BULK + rank,), torch.int8)])
    for value in (None, 0, "", [], torch.empty(0, 2)):
        check_ring(lambda rank, value=value: value)
    assert_usable()


def test_strides_do_not_matter_and_nothing_is_shared():
    after, before = neighbours()
    whole = sample(rg.rank(), (400, 300), torch.complex64)
    views = [whole.T, whole[:, 1], whole[0].expand(3, -1), whole.conj(), whole]
    received = rg.send_recv(views, after, before)
    theirs = sample(before, (400, 300), torch.complex64)
    assert_same(received, [theirs.T, theirs[:, 1], theirs[0].expand(3, -1), theirs.conj(), theirs])
    received[-1].zero_()
    assert_same(whole, sample(rg.rank(), (400, 300), torch.complex64))


@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_around_every_size_at_which_the_route_changes(beyond):
    def head(value):
        return len(encode(value, allow_pickle=False).header)

    count = current_limits().eager_bytes(2) - head(noise(0, (current_limits().eager_bytes(2),), torch.uint8)) + beyond
    check_ring(lambda rank: noise(rank, (count,), torch.uint8))
    check_ring(lambda rank: [noise(rank + n, (LIMITS.packed + beyond * (n % 2),), torch.uint8) for n in range(6)])
    with tiny_limits(chunk=1200), with_limits(packed=500):
        check_ring(lambda rank: str(rank) * (current_limits().eager_bytes(2) - head("") + beyond))
        check_ring(lambda rank: noise(rank, (3 * 1200 + beyond,), torch.uint8))
        check_ring(
            lambda rank: {f"leaf {n}": noise(rank + n, (n * 37 % 700 + beyond + 1,), torch.int8) for n in range(90)}
        )


@pytest.mark.ranks(4)
@pytest.mark.only_on("cpu")  # it counts on a short cut that only CPU tensors take
def test_large_tensors_are_sent_without_a_copy_and_small_ones_together():
    after, before = neighbours()
    rg.send_recv(None, after, before)
    link = communicator_of([rg.rank(), after], "pair").matcher.link
    large = torch.ones(LIMITS.packed)
    with mock.patch.object(link, "send_data", wraps=link.send_data) as spy:
        rg.send_recv([large, *(torch.ones(256) for _ in range(1000))], after, before)
    packed, direct = [message for call in spy.call_args_list for message in call.args[0]]
    assert (packed.nbytes, direct.data_ptr()) == (1024 * 1000, large.data_ptr())


@pytest.mark.ranks(1, 4, groups=STATIC)
def test_order_holds_within_a_tag_and_tags_are_received_in_any_order():
    after, before = neighbours()
    tags = [0, 32767, 5]

    def message(rank, tag, number):
        return sample(rank + tag + number, (BULK if number == 1 else number,))

    sends = [rg.send(message(rg.rank(), tag, n), after, tag=tag, async_op=True) for n in range(3) for tag in tags]
    for number in range(3):
        assert_same(rg.recv(before, tag=5), message(before, 5, number))
    receives = [(tag, n, rg.recv(before, tag=tag, async_op=True)) for tag in (32767, 0) for n in range(3)]
    for tag, number, work in reversed(receives):
        assert_same(work.wait(), message(before, tag, number))
    assert [work.wait() for work in sends] == [None] * 9


@pytest.mark.ranks(4, init=None)
@pytest.mark.parametrize("groups", [None, [[0, 1]]], ids=["dynamic", "static"])
def test_only_the_two_ranks_take_part_and_a_send_waits_for_its_recv(groups):
    rg.init(groups=groups)
    if rg.rank() == 3:
        sent = rg.send("first", 1, async_op=True)
        assert rg.recv(1, tag=1) == "made"
        assert not sent.done()
        rg.send("now", 1, tag=1)
        sent.wait()
    elif rg.rank() == 1:
        rg.send("made", 3, tag=1)
        assert (rg.recv(3, tag=1), rg.recv(3)) == ("now", "first")
    sync()


@pytest.mark.ranks(4)
def test_messages_do_not_mix_with_collectives_and_outlive_a_free():
    pair, other = [rg.rank() & 2, rg.rank() | 1], rg.rank() ^ 1
    rg.send(rg.rank(), other, async_op=True)  # dropped, yet it completes
    assert_usable(pair)
    rg.Group(pair).free()
    assert rg.recv(other) == other
    assert_usable()


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
def test_where_no_thread_can_start_as_at_exit():
    other, value = rg.rank() ^ 1, sample(0, (BULK,))
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't create new thread")):
        work = rg.send(value, other, async_op=True) if rg.rank() % 2 else rg.recv(other, async_op=True)
    assert_same(work.wait(), None if rg.rank() % 2 else value)


def test_send_recv_may_lack_either_half():
    rank, size = rg.rank(), rg.world_size()
    dst, src = rank + 1 if rank + 1 < size else None, rank - 1 if rank else None
    assert rg.send_recv(rank, dst, src, tag=3) == src
    work = rg.send_recv(rank, dst, src, async_op=True)
    assert (work.wait(), work.done(), work.wait()) == (src, True, src)


def test_a_rank_may_send_to_itself():
    me, value = rg.rank(), sample(0, (BULK,))
    waiting = rg.recv(me, tag=1, async_op=True)
    rg.send(value, me)
    value.zero_()
    rg.send("wanted", me, tag=1, async_op=True)
    assert waiting.wait() == "wanted"
    assert_same(rg.recv(me), sample(0, (BULK,)))


def test_a_received_tensor_is_a_leaf_with_the_senders_flag():
    weight = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        plain = weight * 2
    received = rg.send_recv([weight * 2, plain, weight], *neighbours())
    assert [(each.requires_grad, each.is_leaf) for each in received] == [(True, True), (False, True), (True, True)]
    received[0].sum().backward()
    assert weight.grad is None


def view_of_freed_storage():
    whole = torch.ones(100)
    view = whole[10:20]
    whole.untyped_storage().resize_(0)
    return view


BAD_CALLS = [
    (lambda peer: rg.send(view_of_freed_storage(), peer), TypeError, "storage has been freed"),
    (lambda peer: rg.send(torch.empty(9, device="meta")[2:], peer), TypeError, "meta tensor"),
    (
        lambda peer: rg.send(1, rg.world_size()),
        rg.InvalidGroupError,
        r"send: dst must be one of this job's ranks, 0 to",
    ),
    (lambda peer: rg.recv(-1), rg.InvalidGroupError, "recv: src must be an integer from 0 up, got -1"),
    (lambda peer: rg.recv(None), rg.InvalidGroupError, "src must be an integer"),
    (lambda peer: rg.send(1, True), rg.InvalidGroupError, "dst must be an integer"),
    (lambda peer: rg.send(1, peer, tag=32768), ValueError, "tag must be an integer from 0 to 32767, got 32768"),
    (lambda peer: rg.recv(peer, tag=-1, async_op=True), ValueError, "tag must be"),
    (lambda peer: rg.send(1, peer, tag="a"), TypeError, "tag must be"),
    (lambda peer: rg.recv(peer, timeout=0), ValueError, "timeout must be positive"),
    (lambda peer: rg.send([torch.ones(1), threading.Lock()], peer), TypeError, "cannot be pickled"),
    (lambda peer: rg.send(torch.eye(2).to_sparse(), peer, async_op=True), TypeError, "to_dense"),
    (lambda peer: rg.send_recv("must not leave", peer, 99), rg.InvalidGroupError, "send_recv: src must be one of"),
]


@pytest.mark.only_on("cpu", "cuda")  # the fake accelerator has no sparse tensors, and cannot resize storage
def test_bad_use_raises_before_anything_leaves():
    for call, error, words in BAD_CALLS[rg.rank() % 2 :]:
        with pytest.raises(error, match=words):
            call(neighbours()[0])
    check_ring(lambda rank: rank)


@pytest.mark.ranks(4, init={"allow_pickle": False}, launchers=["torchrun"])
def test_a_pickle_is_refused_at_either_end():
    with pytest.raises(TypeError, match="allow_pickle is False"):
        rg.send({1}, rg.rank() ^ 1)
    with mock.patch.object(current.job(), "settings", mock.Mock(allow_pickle=True, timeout=30)):
        rg.send({1}, rg.rank() ^ 1, async_op=True)
    with pytest.raises(TypeError, match="allow_pickle is False on this rank"):
        rg.recv(rg.rank() ^ 1)
    check_ring(lambda rank: rank)


@pytest.mark.ranks(4, restart=True)
def test_random_traffic_between_all_pairs_from_several_threads():
    def talk(tag):
        rng = random.Random(tag)
        plan = [(*rng.choices(range(4), k=2), rng.choice([0, 9, BULK]), seed) for seed in range(60)]
        sends = [rg.send(sample(seed, (n,)), to, tag=tag, async_op=True) for by, to, n, seed in plan if by == rg.rank()]
        for by, to, count, seed in plan:
            if to == rg.rank():
                assert_same(rg.recv(by, tag=tag), sample(seed, (count,)))
        return [work.wait() for work in sends]

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(talk, range(3)))


@pytest.mark.ranks(4, restart=True, launchers=["torchrun"])
def test_traces_match_sends_with_their_receives(tmp_path):
    rg.send_recv(torch.ones(2), *neighbours(), tag=7)
    rg.dump_trace(tmp_path)
    sync()
    assert "The ranks do not diverge" in rankgroup_trace(tmp_path)
    sync()
    if rg.rank() == 2:
        with pytest.raises(rg.PeerTimeoutError):
            rg.recv(1, tag=7, timeout=0.1)
    rg.dump_trace(tmp_path)
    sync()
    assert "rank 2: recv(tag=7, src=1) at test_messages.py" in rankgroup_trace(tmp_path)
