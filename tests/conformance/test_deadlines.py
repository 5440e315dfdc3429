"""An error instead of a hang."""

import dataclasses
import math
import signal
import threading
from datetime import timedelta

import pytest
import torch

import rankgroup as rg

from ..internals import current, harness, sync
from ..matrix import STATIC
from ..oracle import BULK, assert_usable

pytestmark = [pytest.mark.ranks(4, restart=True), pytest.mark.transport]

SOON = 0.3
TRIO = [3, 1, 2]


@pytest.mark.parametrize(("made", "late"), [(True, 2), (False, 1), (False, 2)], ids=["call", "lowest", "creation"])
def test_an_absent_member_is_named_and_breaks_only_that_group(made, late):
    if made:
        rg.barrier(group=TRIO)
    sync()
    if rg.rank() in TRIO and rg.rank() != late:
        with pytest.raises(rg.PeerTimeoutError) as caught:
            rg.all_reduce(torch.ones(BULK), group=TRIO, timeout=timedelta(seconds=SOON))
        assert caught.value.missing == (late,)
        assert isinstance(caught.value, TimeoutError)
        assert f"on [3, 1, 2] timed out after 0.3 s: rank {late} is outside rankgroup, at " in str(caught.value)
    sync()
    if rg.rank() in TRIO:
        with pytest.raises(rg.GroupBrokenError, match="timed out"):
            rg.all_reduce(torch.ones(BULK), group=TRIO)
        for use in (lambda: rg.barrier(group=[1, 2, 3]), lambda: rg.Group(TRIO).native):
            with pytest.raises(rg.GroupBrokenError):
                use()
    if rg.rank() in (0, 2):
        assert_usable([2, 0])
    assert_usable()


@pytest.mark.ranks(4, init=None)
@pytest.mark.routine_under("torchrun")
def test_the_default_timeout_holds_for_subgroups_and_init_fixes_them():
    rg.init()
    job = current.job()
    job.settings = dataclasses.replace(job.settings, timeout=SOON)  # too short for `init` itself
    if rg.rank() == 2:
        with pytest.raises(rg.PeerTimeoutError, match=r"after 0\.3 s"):
            rg.barrier(group=[2, 1])
    sync()
    rg.shutdown()
    rg.init()
    if rg.rank() in (1, 2):
        assert_usable([2, 1])


def test_a_patient_member_hears_of_the_timeout_and_the_late_one_raises_next():
    patient = rg.barrier(timeout=math.inf, async_op=True) if rg.rank() < 2 else None
    sync()
    if rg.rank() < 3:
        with pytest.raises(rg.PeerTimeoutError) as caught:
            patient.wait() if patient else rg.barrier(timeout=SOON)
        assert caught.value.missing == (3,)
    sync()
    with pytest.raises(rg.GroupBrokenError):  # noqa: PT012
        rg.barrier(timeout=math.inf)
        rg.barrier(timeout=math.inf)
    if rg.rank() > 0:
        assert_usable(TRIO)


@pytest.mark.ranks(4, restart=True, groups=STATIC)
def test_a_queued_call_keeps_its_own_deadline():
    if rg.rank() == 0:
        first = rg.barrier(timeout=math.inf, async_op=True)
        with pytest.raises(rg.PeerTimeoutError) as caught:
            rg.barrier(timeout=SOON)
        assert caught.value.missing == (1, 2, 3)
        with pytest.raises(rg.PeerTimeoutError):
            first.wait()


def test_a_slow_member_is_waited_for():
    works = [rg.all_reduce(1, timeout=math.inf, async_op=True)] if rg.rank() else []
    sync()
    if rg.rank() == 1:  # time passes
        with pytest.raises(rg.PeerTimeoutError):
            rg.barrier(group=[1, 2], timeout=SOON)
    sync()
    assert (works[0].wait() if works else rg.all_reduce(1)) == 4


@pytest.mark.parametrize("group", [None, [0, 1, 2]], ids=["call", "creation"])
def test_a_peer_that_has_shut_down_is_not_waited_for(group):
    if harness.number in (1, 2) or (harness.number == 3 and group is None):
        with pytest.raises(rg.PeerFailedError, match="rank 0 has shut down") as caught:
            rg.all_reduce(1, group=group, timeout=math.inf)
        assert 0 in caught.value.ranks
    rg.shutdown()


def test_a_peer_that_is_interrupted_in_a_call_is_not_waited_for():
    if rg.rank() == 1:
        threading.Timer(SOON, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            rg.barrier(timeout=math.inf)
    elif rg.rank() == 2:
        with pytest.raises(rg.PeerFailedError, match="rank 1 raised KeyboardInterrupt") as caught:
            rg.barrier(timeout=math.inf)
        assert caught.value.ranks == (1,)
