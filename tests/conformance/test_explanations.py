"""A timeout says where the missing ranks are, within 3 s of its deadline."""

import contextlib
import ctypes
import math
import os
import re
import sys
import time

import psutil
import pytest

import rankgroup as rg

from ..internals import sync
from ..matrix import NATURAL
from ..oracle import assert_usable

pytestmark = pytest.mark.ranks(4, restart=True, launchers=NATURAL)

SOON = 0.3


@contextlib.contextmanager
def timing_out(*missing, seconds=SOON):
    started = time.monotonic()
    with pytest.raises(rg.PeerTimeoutError) as caught:
        yield caught
    assert seconds <= time.monotonic() - started < seconds + 3
    assert caught.value.missing == missing


def next_line():
    return sys._getframe(1).f_lineno + 1


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def test_each_missing_rank_is_located(tmp_path):
    done = tmp_path / "done"
    rg.barrier(group=[2, 3])
    if rg.rank() == 2:
        line = next_line()
        elsewhere = rg.barrier(group=[2, 3], async_op=True)
    elif rg.rank() == 1:
        line = next_line() + 2
        sync(line)
        os.mkfifo(done)
        os.close(os.open(done, os.O_RDONLY))  # blocks on this very line
    if rg.rank() != 1:
        lines = sync(line if rg.rank() == 2 else None)
    if rg.rank() == 0:
        with timing_out(1, 2) as caught:
            rg.all_reduce(1, group=[0, 1, 2], timeout=SOON)
        os.close(os.open(done, os.O_WRONLY))
        assert str(caught.value).startswith(
            "all_reduce #1 on [0, 1, 2] timed out after 0.3 s: "
            f"rank 1 is outside rankgroup, at test_explanations.py:{lines[1]}; "
            f"rank 2 is in barrier #2 on [2, 3], at test_explanations.py:{lines[2]}. "
        )
        assert "deadlock" not in str(caught.value)
    sync()
    elsewhere.wait() if rg.rank() == 2 else rg.barrier(group=[2, 3])


@pytest.mark.also_under("horovodrun-mpi")
def test_a_cycle_of_waits_is_shown_as_a_deadlock():
    # 1 waits for 2, 2 for 3, and 3 for 1. Rank 0, which alone runs out of time, is stuck behind them.
    group = [[0, 1], [1, 2], [2, 3], [3, 1]][rg.rank()]
    sync()
    if rg.rank() == 0:
        with timing_out(1, seconds=1) as caught:
            rg.barrier(group=group, timeout=1)
        steps = re.findall(r"\n  (rank \d waits for rank \d in barrier #1 on \[.*\]), at test_", str(caught.value))
        assert "This is a deadlock" in str(caught.value)
        assert steps == [
            "rank 1 waits for rank 2 in barrier #1 on [1, 2]",
            "rank 2 waits for rank 3 in barrier #1 on [2, 3]",
            "rank 3 waits for rank 1 in barrier #1 on [3, 1]",
        ]
    else:
        with pytest.raises((rg.PeerTimeoutError, rg.GroupBrokenError), match="This is a deadlock"):
            rg.barrier(group=group, timeout=1.3)


def test_async_calls_that_nobody_waits_for_are_no_deadlock():
    if rg.rank() == 1:
        pending = rg.barrier(group=[0, 1, 2], async_op=True)
    sync()
    if rg.rank() == 0:
        with timing_out(1) as caught:
            rg.barrier(group=[0, 1], timeout=SOON)
        assert "deadlock" not in str(caught.value)
    sync()
    pending.wait() if rg.rank() == 1 else rg.barrier(group=[0, 1, 2])


def test_a_rank_that_holds_the_gil_is_silent_but_never_dead():
    for ranks in ([0, 2], [1, 2]):
        rg.barrier(group=ranks)
    sync()
    if rg.rank() == 2:
        hold_the_gil(2.5)
    if rg.rank() == 0:
        with timing_out(2) as caught:
            rg.barrier(group=[0, 2], timeout=SOON)
        assert "rank 2 does not answer" in str(caught.value)
    elif rg.rank() < 3:
        assert rg.all_reduce(1, group=[1, 2], timeout=math.inf) == 2
    assert_usable()


@pytest.mark.parametrize("frozen", [2, 0], ids=["peer", "host of the store"])
def test_a_stopped_process_does_not_hold_a_call_past_its_deadline(frozen):
    rg.barrier(group=[1, frozen])
    pid = sync(os.getpid())[frozen]
    if rg.rank() == 1:
        process = psutil.Process(pid)
        process.suspend()
        try:
            time.sleep(0.05)  # so that Horovod's loop has run into it, which is the harder case
            with timing_out(frozen) as caught:
                rg.barrier(group=[1, frozen], timeout=SOON)
        finally:
            process.resume()
        assert f"rank {frozen} does not answer" in str(caught.value)
    sync()
    assert_usable()


@pytest.mark.ranks(4, restart=True, launchers=["horovodrun-gloo", "horovodrun-mpi"])
@pytest.mark.also_under("horovodrun-mpi")
def test_on_horovod_a_non_member_that_holds_up_a_creation_is_named():
    sync()
    if rg.rank() == 3:
        hold_the_gil(3)
    elif rg.rank() < 2:
        time.sleep(0.2)  # for rank 3 to take the GIL
        with timing_out(3) as caught:
            rg.barrier(group=[0, 1], timeout=SOON)
        assert "rank 3 does not answer" in str(caught.value)
    assert_usable()
