"""A peer that leaves is noticed within 5 s, whatever the timeout, and leaving never hangs."""

import contextlib
import dataclasses
import math
import signal
import sys
import time
from unittest import mock

import pytest

import rankgroup as rg
from rankgroup._membership import status_store

from ..internals import current, harness, sync
from ..matrix import NATURAL
from ..oracle import assert_usable

pytestmark = [
    pytest.mark.ranks(4, restart=True, launchers=NATURAL),
    pytest.mark.also_under("mpirun"),
    pytest.mark.transport,
]


def leave_in_finally():
    with contextlib.suppress(ValueError):
        try:
            raise ValueError("the cause")
        finally:
            rg.shutdown()


def leave_with_a_call_pending():
    rg.barrier(group=[3, 0], timeout=math.inf, async_op=True)
    rg.shutdown()


WAYS = {
    "raised ValueError: the cause": lambda: current.stop(ValueError("the cause")),  # as an uncaught one does
    "has shut down, while handling ValueError: the cause": leave_in_finally,
    r"has shut down\.": leave_with_a_call_pending,
}


@pytest.mark.parametrize("way", WAYS, ids=["uncaught", "finally", "pending"])
def test_a_peer_that_leaves_is_noticed(way):
    groups = {0: [None], 1: [None, [1, 2, 3]], 2: [None, [1, 2, 3]], 3: []}[rg.rank()]
    works = [rg.barrier(group=group, timeout=math.inf, async_op=True) for group in groups]
    sync()
    started = time.monotonic()
    if rg.rank() == 3:
        WAYS[way]()
    for work in works:
        with pytest.raises(rg.PeerFailedError, match=f"rank 3 {way}") as caught:
            work.wait()
        assert 3 in caught.value.ranks
        assert time.monotonic() - started < 5
    rg.shutdown()


def test_shutdown_during_an_exception_neither_waits_nor_disturbs():
    pending = rg.all_reduce(1, group=[0, 1], async_op=True) if rg.rank() == 0 else None
    if harness.number == 0:
        leave_in_finally()
        with pytest.raises(rg.NotInitializedError):
            rg.rank()
    sync()
    if harness.number < 2:
        assert (pending.wait() if pending else rg.all_reduce(1, group=[0, 1])) == 2
    else:
        assert_usable([3, 2])
    if harness.number > 0:
        rg.shutdown()
    rg.init()
    assert_usable()


def test_a_signal_handler_may_shut_down_in_the_middle_of_a_call():
    def handler(*_):
        with pytest.raises(RuntimeError, match="in the middle of barrier"):
            rg.barrier()
        rg.shutdown()
        sys.exit(0)

    if rg.rank() == 1:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(SystemExit):
            rg.barrier(timeout=math.inf)
    elif rg.rank() == 2:
        with pytest.raises(rg.PeerFailedError, match="rank 1 raised SystemExit"):
            rg.barrier(timeout=math.inf)


@pytest.mark.ranks(4, restart=True, launchers=["torchrun"])
@mock.patch.multiple(status_store, _SECONDS_BETWEEN_QUESTIONS=0.05, _LEAST_PATIENCE=0.2)
@pytest.mark.parametrize("answers", [True, False])
def test_a_finished_rank_waits_only_for_a_peer_that_answers(answers, tmp_path):
    job = current.job()
    job.settings = dataclasses.replace(job.settings, timeout=0.2)
    if rg.rank() == 0:
        if not answers:
            job.communicators.control.agent.stop()
        sync()
        deadline = time.monotonic() + (1 if answers else 30)
        while len(list(tmp_path.iterdir())) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(list(tmp_path.iterdir())) == (0 if answers else 3)
        rg.shutdown()
    else:
        sync()
        rg.shutdown()
        (tmp_path / str(harness.number)).touch()
