"""The harness itself: a failure shows its rank, and a hang fails alone."""

import os
import time

import psutil
import pytest

import rankgroup as rg

from ..harness.job import Job, RankFailure
from ..harness.setups import MPIRUN


def pid():
    return os.getpid()


def fails_on_one_rank():
    assert rg.rank() + 5 == 5


def hangs_on_one_rank():
    if rg.rank() == 1:
        time.sleep(600)


@pytest.mark.parametrize("setup", [MPIRUN], ids=str)
def test_failures_and_hangs_are_reported_and_leave_no_process(setup):
    job = Job(setup, 2)
    try:
        pids = job.call(pid, init={})
        assert job.call(pid, init={}) == pids
        with pytest.raises(RankFailure, match=r"(?s)ranks \[1\] did not finish.*in hangs_on_one_rank"):
            job.call(hangs_on_one_rank, init={}, timeout=0.5)
        assert all(each.status() == "zombie" for each in psutil.process_iter() if each.pid in pids)
        with pytest.raises(RankFailure, match=r"(?s)^---- rank 1 ----.*assert \(1 \+ 5\) == 5"):
            job.call(fails_on_one_rank, init={})
    finally:
        job.stop()
