"""Deadlines hold for NCCL's connection, and for kernels whose calls have returned."""

import contextlib
import io
import threading

import pytest
import torch

import rankgroup as rg
from rankgroup._concurrency.waiting import polled
from rankgroup._testing.rank import sync
from rankgroup.torch.nccl import NcclTransport

from ..internals import communicator_of
from . import fake_nccl
from .probes import module

pytestmark = pytest.mark.ranks(4, launchers=["torchrun"], init={"checks": False}, restart=True)


def test_a_kernel_that_waits_for_an_absent_peer_is_aborted(monkeypatch):
    x = rg.all_reduce_(torch.ones(5), group=[0, 1])
    module().synchronize()
    if rg.rank() == 0:
        monkeypatch.setattr(fake_nccl, "hold", True)
        communicator = communicator_of([0, 1])
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            rg.all_reduce_(x, group=[0, 1], timeout=0.5)
            assert communicator.failure is None
            assert polled(lambda: communicator.connection.transport._nccl.is_aborted)(30)
        module().synchronize()
        assert "has aborted the GPU transfer of all_reduce_, at test_aborts.py:" in stderr.getvalue()
        with pytest.raises(rg.GroupBrokenError, match=r"all_reduce_ #2 .* timed out .* rank 1 is outside rankgroup"):
            rg.all_reduce_(x, group=[0, 1], async_op=True).wait()
        monkeypatch.undo()
    sync()
    assert rg.all_reduce_(torch.ones(1)).item() == 4


def test_kernels_that_are_stuck_on_two_groups_are_both_aborted_even_without_stderr(monkeypatch):
    groups = [[0, 1], [0, 2]]
    values = [rg.all_reduce_(torch.ones(5), group=each) for each in groups]
    module().synchronize()
    if rg.rank() == 0:
        monkeypatch.setattr(fake_nccl, "hold", True)
        transports = [communicator_of(each).connection.transport._nccl for each in groups]
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            stderr.close()
            for value, group in zip(values, groups, strict=True):
                rg.all_reduce_(value, group=group, timeout=0.5, async_op=True).wait()
            assert polled(lambda: all(each._aborting and each._aborting.is_done for each in transports))(30)
        module().synchronize()
    sync()


def test_an_error_that_nccl_reports_breaks_the_group(monkeypatch):
    x = rg.all_reduce_(torch.ones(5), group=[0, 1])
    if rg.rank() == 0:
        monkeypatch.setattr(fake_nccl, "hold", True)
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            rg.all_reduce_(x, group=[0, 1])
            for kernel in fake_nccl.held:
                kernel.has_failed = True
            assert polled(lambda: communicator_of([0, 1]).connection.transport._nccl.is_aborted)(30)
        assert "NCCL has reported an error" in stderr.getvalue()
        with pytest.raises(rg.GroupBrokenError):
            rg.all_reduce_(x, group=[0, 1])
    sync()


def test_a_kernel_that_ends_late_survives_the_failure_of_a_later_call(monkeypatch):
    rg.all_reduce_(torch.ones(5), group=[0, 1])
    if rg.rank() == 0:
        monkeypatch.setattr(fake_nccl, "hold", True)
        rg.all_reduce_(torch.ones(5), group=[0, 1])
        with pytest.raises(rg.PeerTimeoutError):
            rg.barrier(group=[0, 1], timeout=1.0)
        assert not communicator_of([0, 1]).connection.transport._nccl.is_aborted
        fake_nccl.held.clear()
    sync()
    if rg.rank() == 1:
        monkeypatch.setattr(fake_nccl, "hold", True)
        rg.all_reduce_(torch.ones(5), group=[0, 1])
        fake_nccl.held.clear()
    module().synchronize()


def test_a_connection_that_does_not_come_about_times_out(monkeypatch):
    has_given_up, launch = threading.Event(), NcclTransport.all_reduce
    if rg.rank() == 1:
        monkeypatch.setattr(NcclTransport, "all_reduce", lambda *given: has_given_up.wait() and launch(*given))
    rg.barrier(group=[0, 1])
    if rg.rank() < 2:
        with pytest.raises(rg.PeerTimeoutError):
            rg.all_reduce_(torch.ones(5), group=[0, 1], timeout=0.5)
    sync()
    has_given_up.set()
    assert rg.all_reduce_(torch.ones(1)).item() == 4


def test_a_timeout_names_the_earlier_call_that_holds_up_the_launch(monkeypatch):
    rg.all_reduce_(torch.ones(1), group=[0, 2])
    monkeypatch.setattr(fake_nccl, "hold", True)
    earlier = rg.all_gather("late", group=[0, 1], async_op=True) if rg.rank() == 0 else None
    if rg.rank() in (0, 2):
        work = rg.all_reduce(torch.ones(1), group=[0, 2], async_op=True, timeout=30 if rg.rank() else 0.5)
    if rg.rank() == 0:
        with pytest.raises(rg.PeerTimeoutError, match=r"only after all_gather #1 on \[0, 1\], at test_aborts.py"):
            work.wait()
    sync()
    if rg.rank() == 2:
        with contextlib.suppress(rg.PeerTimeoutError):  # unless it has launched already
            work.wait()
        assert polled(lambda: communicator_of([0, 2]).failure)(30)
    assert (earlier.wait() if earlier else rg.all_gather("late", group=[0, 1])) in (["late"] * 2, None)
