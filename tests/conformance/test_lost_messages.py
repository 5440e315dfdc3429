"""A message that nobody sends, or nobody receives, is an error that says why."""

import math

import pytest
import torch

import rankgroup as rg

from ..internals import current, harness, sync
from ..matrix import NATURAL
from ..oracle import BULK, assert_same, assert_usable, sample

pytestmark = [
    pytest.mark.ranks(4, restart=True, launchers=NATURAL),
    pytest.mark.transport,
    pytest.mark.routine_under("python", "torchrun", "mpirun"),
]

SOON = 0.3


@pytest.mark.parametrize("made", [True, False], ids=["call", "creation"])
def test_an_unanswered_recv_breaks_only_that_pair(made):
    me, other = rg.rank(), rg.rank() ^ 1
    if made:
        rg.send_recv(None, other, other)
    sync()
    if me in (0, 3):  # the lower rank of one pair, and the higher of another
        bystander = rg.send(torch.ones(BULK), other, tag=1, timeout=math.inf, async_op=True)
        words = f"recv #1 from rank {other} with tag 2 timed out after 0.3 s: rank {other} is outside rankgroup, at "
        with pytest.raises(rg.PeerTimeoutError, match=words) as caught:
            rg.recv(other, tag=2, timeout=SOON)
        assert caught.value.missing == (other,)
        with pytest.raises(rg.PeerTimeoutError, match=words):
            bystander.wait()
    sync()
    with pytest.raises(rg.GroupBrokenError, match="timed out"):
        rg.recv(other, timeout=math.inf)
    assert rg.send_recv(me, me ^ 2, me ^ 2) == me ^ 2
    assert_usable([me & 2, me | 1])


def test_a_late_recv_never_reads_what_the_sender_has_taken_back():
    other, value = rg.rank() ^ 1, torch.ones(BULK)
    rg.send_recv(None, other, other)
    if rg.rank() % 2:
        with pytest.raises(rg.PeerTimeoutError):
            rg.send(value, other, timeout=SOON)
        value.zero_()
    sync()
    if rg.rank() % 2 == 0:
        with pytest.raises(rg.GroupBrokenError):
            rg.recv(other)


def test_two_ranks_that_both_send_are_told_so():
    me, other = rg.rank(), rg.rank() ^ 1
    rg.send_recv(None, other, other)
    value = torch.ones(BULK) if me < 2 else 1
    with pytest.raises(rg.PeerTimeoutError, match="This is a deadlock") as caught:
        rg.send(value, other, timeout=math.inf if me == 3 else 1)
    assert caught.value.missing == (other,)
    assert f"rank {other} waits for rank {me} in send #2 to rank {me}, at test_lost_messages.py:" in str(caught.value)


@pytest.mark.ranks(1, restart=True)
def test_a_recv_from_oneself_says_that_nothing_was_sent():
    with pytest.raises(rg.PeerTimeoutError, match="this rank has not sent it") as caught:
        rg.recv(0, timeout=0.05)
    assert caught.value.missing == (0,)


def test_what_a_finished_peer_sent_is_still_delivered():
    if harness.number == 0:
        rg.send(sample(0, (BULK,)), 1, tag=1, async_op=True)
        rg.send("last", 1, tag=1, async_op=True)
    elif harness.number == 1:
        with pytest.raises(rg.PeerFailedError, match="rank 0 has shut down") as caught:
            rg.recv(0, tag=2, timeout=math.inf)
        assert caught.value.ranks == (0,)
        assert_same([rg.recv(0, tag=1), rg.recv(0, tag=1)], [sample(0, (BULK,)), "last"])
        with pytest.raises(rg.PeerFailedError, match="recv #3 from rank 0 with tag 1 failed: rank 0 has shut down"):
            rg.recv(0, tag=1, timeout=math.inf)
    elif harness.number == 2:
        with pytest.raises(rg.PeerFailedError, match="rank 0 has shut down"):
            rg.send(1, 0, timeout=math.inf)
    rg.shutdown()


def test_a_peer_that_fails_is_not_waited_for():
    rg.send_recv(None, harness.number ^ 1, harness.number ^ 1)
    if harness.number == 3:
        current.stop(ValueError("the cause"))  # as an uncaught one does
    elif harness.number > 0:
        with pytest.raises(rg.PeerFailedError, match="rank 3 raised ValueError: the cause"):
            rg.send_recv(torch.ones(BULK), 3, 3, timeout=math.inf)
    sync()
