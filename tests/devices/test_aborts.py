"""Deadlines hold for NCCL's connection, and for kernels whose calls have returned."""

import contextlib
import io
import re
import threading
from unittest import mock

import pytest
import torch

import rankgroup as rg
from rankgroup import _exit_status
from rankgroup.torch.nccl import NcclTransport

from ..internals import communicator_of, polled, sync
from . import fake_nccl
from .probes import module

pytestmark = [
    pytest.mark.ranks(4, launchers=["torchrun"], init={"checks": False}, restart=True),
    pytest.mark.only_on("fake", "cuda"),
]


@contextlib.contextmanager
def ending_the_process(group):
    """The block must make the library end the process, before it has aborted the transfer. Yields what it says."""
    transport, exits = communicator_of(group).connection.nccl, []

    def at_once(status):
        exits.append((status, transport.is_aborted))
        transport.abort()  # since this process lives on

    with mock.patch.object(_exit_status, "at_once", at_once), contextlib.redirect_stderr(io.StringIO()) as stderr:
        yield stderr
        assert polled(lambda: exits and transport.is_aborted)(30)
    assert exits == [(1, False)]
    module().synchronize()


@pytest.mark.parametrize("has_stderr", [True, False])
def test_a_kernel_that_waits_for_an_absent_peer_ends_the_process(has_stderr, monkeypatch):
    x = rg.all_reduce_(torch.ones(5), group=[0, 1])
    module().synchronize()
    if rg.rank() == 0:
        monkeypatch.setattr(fake_nccl, "hold", True)
        with ending_the_process([0, 1]) as stderr:
            if not has_stderr:
                stderr.close()
            rg.all_reduce_(x, group=[0, 1], timeout=0.5, async_op=not has_stderr)
        if has_stderr:
            reason = r"GPU transfer of all_reduce_, at test_aborts.py:.* timed out .* rank 1 is outside rankgroup"
            assert re.search(reason, stderr.getvalue())
        monkeypatch.undo()
    sync()
    assert rg.all_reduce_(torch.ones(1)).item() == 4


@pytest.mark.only_on("fake")  # only it can be made to do this, or can see it
def test_an_error_that_nccl_reports_ends_the_process(monkeypatch):
    x = rg.all_reduce_(torch.ones(5), group=[0, 1])
    if rg.rank() == 0:
        monkeypatch.setattr(fake_nccl, "hold", True)
        with ending_the_process([0, 1]) as stderr:
            rg.all_reduce_(x, group=[0, 1])
            for kernel in fake_nccl.held:
                kernel.has_failed = True
        assert "NCCL has reported an error" in stderr.getvalue()
    sync()


def test_a_kernel_that_ends_late_survives_the_failure_of_a_later_call(monkeypatch):
    rg.all_reduce_(torch.ones(5), group=[0, 1])
    if rg.rank() == 0:
        monkeypatch.setattr(fake_nccl, "hold", True)
        rg.all_reduce_(torch.ones(5), group=[0, 1])
        with pytest.raises(rg.PeerTimeoutError):
            rg.barrier(group=[0, 1], timeout=1.0)
        assert not communicator_of([0, 1]).connection.nccl.is_aborted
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
    monkeypatch.setattr(_exit_status, "at_once", lambda _: communicator_of([0, 2]).connection.nccl.abort())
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
        assert polled(lambda: communicator_of([0, 2]).failure and communicator_of([0, 2]).is_idle)(30)
    assert (earlier.wait() if earlier else rg.all_gather("late", group=[0, 1])) in (["late"] * 2, None)
