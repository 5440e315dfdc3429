"""What differs when the ranks are on two hosts."""

import contextlib
import socket
import subprocess
import time
from unittest import mock

import psutil
import pytest
import torch

import rankgroup as rg
from rankgroup._tools.launchers import PYTHON, LaunchedProcess
from rankgroup._tools.pytest_plugin import WorkerJob
from rankgroup._tools.pytest_rank import Place, sync

from ..internals import current, harness
from ..matrix import NATURAL, ROOT
from ..natives import native_sum
from ..oracle import BULK, assert_usable
from ..starting.commands import STOCK, command, places, run_nodes
from .network import ADDRESSES, spread

pytestmark = pytest.mark.two_hosts


@pytest.mark.ranks(4, restart=True)
def test_each_rank_knows_its_place_and_the_backends_own_calls_cross_too():
    found = rg.all_gather((socket.gethostname(), rg.local_rank()))
    assert found == [("node-a", 0), ("node-a", 1), ("node-b", 0), ("node-b", 1)]
    assert rg.Group.local() == rg.Group([0, 1] if rg.rank() < 2 else [2, 3])
    assert rg.Group.cross() == rg.Group([rg.rank() % 2, rg.rank() % 2 + 2])
    assert native_sum(rg.Group.world().native, 1.0) == 4


@pytest.mark.ranks(4)
def test_the_store_listens_only_at_the_address_that_the_other_host_uses():
    if store := current.job().hosted_store:
        listeners = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        assert [each.laddr.ip for each in listeners if each.laddr.port == store.port] == ["10.77.0.1"]
    assert sync(store is not None) == [True, False, False, False]


@pytest.mark.ranks(4, launchers=["mpirun"], init=None)
def test_a_container_may_have_its_own_name_on_its_hosts_network():
    with mock.patch("socket.gethostname", return_value="box" if harness.number == 1 else socket.gethostname()):
        rg.init()
    assert_usable()


def bytes_across(call):
    """In both directions, as the kernel counts them."""

    def count():
        sync()
        link = psutil.net_io_counters(pernic=True)["eth0"]
        return sync(link.bytes_sent + link.bytes_recv)[0]

    before = count()
    call()
    return count() - before


@pytest.mark.ranks(4, init=None)
def test_fewer_bytes_cross_the_link_with_shared_memory(monkeypatch):
    monkeypatch.delenv("RANKGROUP_SHARED_MEMORY", raising=False)
    x, counts = torch.ones(1 << 22), []
    calls = {
        "all_reduce_": lambda: rg.all_reduce_(x),
        "max": lambda: rg.all_reduce_(x, "max"),
        "reduce_scatter": lambda: rg.reduce_scatter(x),
        "broadcast_": lambda: rg.broadcast_(x),
        "all_gather": lambda: rg.all_gather(x.chunk(4)[0]),
    }
    for shared_memory in (False, True):
        rg.init(shared_memory=shared_memory)
        counts.append({name: round(bytes_across(call) / x.nbytes, 2) for name, call in calls.items()})
        backend = rg.backend()
        rg.shutdown()
    flat, by_host = counts
    if harness.number == 0:
        print(f"\nin multiples of the tensor: flat {flat}, by host {by_host}")
    least = {"all_reduce_": 2, "max": 2, "reduce_scatter": 1, "broadcast_": 1, "all_gather": 1}
    for name in ["max", "reduce_scatter", "all_gather"] if backend == "horovod" else calls:  # it keeps two flat routes
        assert least[name] <= by_host[name] < 1.1 * least[name] < flat[name], name


def place_of(function):
    return Place(__name__, __file__, (function.__name__,))


def neighbours():
    """As the groups' own collectives report them."""
    local, cross = (rg.all_gather(rg.rank(), group=group) for group in (rg.Group.local(), rg.Group.cross()))
    return rg.local_rank(), rg.local_size(), local, cross


@pytest.mark.parametrize("launcher", NATURAL, indirect=True)
def test_hosts_with_different_numbers_of_ranks(launcher):
    job = WorkerJob(spread(launcher, (1, 3)), 4)
    try:
        assert job.call(place_of(neighbours), init={}) == [
            (0, 1, [0], [0, 1]),
            (0, 3, [1, 2, 3], [0, 1]),
            (1, 3, [1, 2, 3], [2]),
            (2, 3, [1, 2, 3], [3]),
        ]
    finally:
        job.kill()


def test_a_job_without_a_launcher_whose_ranks_alternate_between_hosts():
    program = (
        "import sys, rankgroup as rg; rg.init(rank=sys.argv[1], world_size=3, address='10.77.0.1:29400', timeout=60);"
        "print(rg.local_rank(), rg.Group.local().ranks, rg.Group.cross().ranks, rg.all_reduce(1))"
    )
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                LaunchedProcess(["on", host, *PYTHON.command(1, "-c", program, rank)], PYTHON.environment(), ROOT)
            )
            for rank, host in enumerate(["node-a", "node-b", "node-a"])
        ]
        outcomes = [(each.status(90), each.output().splitlines()[-1]) for each in ranks]
    assert outcomes == [(0, "0 (0, 2) (0, 1) 3"), (0, "0 (1,) (0, 1) 3"), (0, "1 (0, 2) (2,) 3")]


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
def test_the_launcher_is_detected_and_a_cut_link_is_an_error(launcher):
    job = WorkerJob(spread(launcher), 4)
    try:
        assert job.call(place_of(backend_name), init={}) == [launcher.backend] * 4
        job.call(place_of(lose_the_link), init={})
    finally:
        job.kill()


def test_rankgroup_run_takes_torchruns_place():
    options = ("-n", 2, "--nnodes", 2, "--master-addr", ADDRESSES["node-a"])
    nodes = [(["on", host, *command(*options, "--node-rank", n, *STOCK)], {}) for n, host in enumerate(ADDRESSES)]
    assert places(*run_nodes(*nodes)) == [[rank, 4, rank % 2, 2] for rank in range(4)]
