"""What differs when the ranks are on two hosts."""

import socket
import subprocess
import time
from unittest import mock

import pytest
import torch

import rankgroup as rg
from rankgroup._testing import plugin
from rankgroup._testing import rank as harness
from rankgroup._testing.job import WorkerJob
from rankgroup._testing.rank import sync
from rankgroup._testing.request import Place

from ..matrix import NATURAL
from ..natives import native_sum
from ..oracle import BULK, assert_usable


@pytest.mark.ranks(4, restart=True)
def test_each_rank_knows_its_place_and_the_backends_own_calls_cross_too():
    places = rg.all_gather((socket.gethostname(), rg.local_rank()))
    assert places == [("node-a", 0), ("node-a", 1), ("node-b", 0), ("node-b", 1)]
    assert native_sum(rg.Group.world().native, 1.0) == 4


@pytest.mark.ranks(4, launchers=["mpirun"], init=None)
def test_a_container_may_have_its_own_name_on_its_hosts_network():
    with mock.patch("socket.gethostname", return_value="box" if harness.number == 1 else socket.gethostname()):
        rg.init()
    assert_usable()


def place_of(function):
    return Place(__name__, __file__, (function.__name__,))


def backend_name():
    return rg.backend()


def set_link(state):
    sync()
    if rg.rank() == 2:
        subprocess.run(["ip", "link", "set", "eth0", state], check=True, timeout=30)
    sync()


def lose_the_link():
    across = rg.rank() ^ 2
    assert_usable()
    rg.send_recv(None, across, across)
    set_link("down")
    try:
        for call in (
            lambda: rg.all_reduce(torch.ones(BULK), timeout=1),
            lambda: rg.send_recv(torch.ones(BULK), across, across, timeout=1),
            lambda: rg.barrier(group=[rg.rank(), across], timeout=1),  # which has to be made
        ):
            started = time.monotonic()
            with pytest.raises((rg.PeerTimeoutError, rg.PeerFailedError)):
                call()
            assert time.monotonic() - started < 1 + 3
    finally:
        set_link("up")


@pytest.mark.parametrize("launcher", NATURAL, indirect=True)
def test_the_launcher_is_detected_and_a_cut_link_is_an_error(launcher, pytestconfig):
    (spread,) = (each for each in plugin.chosen(pytestconfig) if each.name == launcher.name)
    job = WorkerJob(spread, 4)
    try:
        assert job.call(place_of(backend_name), init={}) == [launcher.backend] * 4
        job.call(place_of(lose_the_link), init={})
    finally:
        job.kill()
