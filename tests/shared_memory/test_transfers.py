"""Data on both sides of every boundary of the buffers and rings."""

import itertools
import random
import sys

import pytest
import torch

import rankgroup as rg
from rankgroup._transport import _native, shm_transport
from rankgroup._transport.link import TAGS

from ..internals import sync
from ..oracle import assert_same, noise, reduced, sample
from ..resources import python_calls

pytestmark = [pytest.mark.ranks(4, launchers=["torchrun"]), pytest.mark.shared_memory]

GROUPS = [[0, 1, 2, 3], [3, 1, 2], [2, 0]]


@pytest.mark.parametrize("beyond", [1, *(pytest.param(each, marks=pytest.mark.soak) for each in (-1, 0))])
def test_collectives_around_whole_pieces(beyond):
    for ranks in (ranks for ranks in GROUPS if rg.rank() in ranks):
        me = ranks.index(rg.rank())
        for dtype, op in [
            (torch.float32, "sum"),
            (torch.bfloat16, "mean"),
            (torch.int16, "mean"),
            (torch.uint8, "max"),
        ]:
            count = 2 * len(ranks) * shm_transport._PIECE // max(dtype.itemsize, 8 * (dtype is torch.int16)) + beyond
            inputs = [sample(rank, (count,), dtype) for rank in ranks]
            expected = reduced(inputs, op)
            assert_same(rg.all_reduce(inputs[me], op, group=ranks), expected)
            assert_same(rg.reduce_scatter(inputs[me], op, group=ranks), expected.chunk(len(ranks))[me])
            if expected.dtype is dtype:
                assert_same(rg.all_reduce_(inputs[me], op, group=ranks), expected)
        inputs = [noise(rank, (rank * shm_transport._PIECE + beyond + 1,), torch.uint8) for rank in ranks]
        assert_same(rg.all_gather(inputs[me], group=ranks), inputs)
        assert_same(rg.broadcast(inputs[me], ranks[0], group=ranks), inputs[0])


def test_rounds_in_which_some_members_have_nothing():
    def value(sender, receiver):
        return noise(sender, (3 * shm_transport._PIECE + 5 if (sender, receiver) == (1, 2) else sender,), torch.uint8)

    me = rg.rank()
    assert_same(rg.all_to_all([value(me, peer) for peer in range(4)]), [value(peer, me) for peer in range(4)])
    sizes = [0, shm_transport._PIECE, 1, 0]
    inputs = [sample(rank, (sum(sizes),)) for rank in range(4)]
    assert_same(rg.reduce_scatter(inputs[me], sizes=sizes), reduced(inputs, "sum").split(sizes)[me])


def test_a_large_deterministic_sum_keeps_the_group_order():
    ranks = [2, 0, 3, 1]
    x = torch.full((shm_transport._PIECE + 1,), [1e8, 1.0, -1e8, 1.0][ranks.index(rg.rank())])
    assert rg.all_reduce_(x, group=ranks, deterministic=True).unique().tolist() == [1]


@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_messages_around_the_whole_pipe(beyond):
    after, before = (rg.rank() + 1) % 4, (rg.rank() - 1) % 4
    for quarters, count in itertools.product([1, 4, 9], [1, 5]):
        size = quarters * _native.DATA_BYTES // 4 // count + beyond
        sent, expected = ([noise(r + n, (size,), torch.uint8) for n in range(count)] for r in (rg.rank(), before))
        assert_same(rg.send_recv(sent, after, before), expected)


@pytest.mark.soak
def test_more_messages_than_the_ring_of_requests_holds():
    if rg.rank() < 2:
        peer = 1 - rg.rank()
        for step in range(len(TAGS) + 10):
            assert rg.send_recv(step, peer, peer, tag=step % 7) == step


def test_a_small_send_recv_needs_no_other_thread():
    peer, x = rg.rank() ^ 1, torch.ones(4)
    tries = [python_calls(lambda: rg.send_recv(x, peer, peer)) for _ in range(50)]
    assert any("submit" not in calls for calls in tries)  # one whose peer is late does need a thread


def test_send_recv_among_async_messages_and_late_peers():
    rng, after, before = random.Random(rg.rank()), (rg.rank() + 1) % 4, (rg.rank() - 1) % 4
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for step in range(60):
            size = random.Random(step).choice([1, 70_000, 600_000])
            pending = [rg.send(sample(step, (size,)), after, tag=1, async_op=True)] if step % 3 else []
            if rng.random() < 0.2:
                sample(0, (300_000,))  # takes longer than a peer waits on its own thread
            pending += [rg.recv(before, tag=1, async_op=True)] if step % 3 else []
            assert_same(rg.send_recv(sample(step + rg.rank(), (size,)), after, before), sample(step + before, (size,)))
            assert_same([each.wait() for each in pending], [None, sample(step, (size,))] if step % 3 else [])
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.ranks(4, launchers=["mpirun"])
def test_the_programs_own_mpi_requests_advance_during_our_waits():
    from mpi4py import MPI

    peer, data = rg.rank() ^ 1, bytearray(8)
    for call in (rg.barrier, lambda: rg.send_recv(None, peer, peer)):
        call()
        if rg.rank() % 2:
            sync()
            MPI.COMM_WORLD.Ssend(b"12345678", peer)  # it returns only once the peer's MPI has matched it
            call()
        else:
            request = MPI.COMM_WORLD.Irecv(data, peer)
            sync()
            call()
            request.Wait()
            assert data == b"12345678"
