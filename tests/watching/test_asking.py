"""Who may ask, stacks, traces from a live job, the stall warning, and what a job that nobody asks does."""

import contextlib
import json
import os
import pty
import re
import socket
import subprocess
import time

import psutil
import pytest
import torch

import rankgroup as rg
from rankgroup._communicator.snapshot import find_addresses

from ..internals import current, harness, polled, sync
from ..oracle import rankgroup_trace
from ..resources import workers
from ..torch_backend.worlds import everyones_warnings
from .doors import ask, ask_for_json, command, doors, entered, on_ranks


def on_rank_0(action):
    """The others wait in one call."""
    return rg.broadcast(action() if rg.rank() == 0 else None)


@pytest.mark.ranks(4, launchers=["torchrun", "mpirun", "horovodrun-gloo"])
def test_traces_and_stacks_of_a_live_job(tmp_path):
    secret = f"value{6 * 7}"  # noqa: F841
    rg.barrier()
    assert "wrote 4 of 4 traces" in on_rank_0(lambda: ask("--dump", tmp_path / "new folder"))
    assert len([*(tmp_path / "new folder").iterdir()]) == 4
    assert "from ranks 0, 1, 2, 3" in on_rank_0(lambda: rankgroup_trace(tmp_path / "new folder"))
    stacks = on_rank_0(lambda: ask("--stacks"))
    assert re.search(r"\nRanks 1-3, MainThread:\n(  .*\n)*  watching/test_asking.py:\d+ in on_rank_0", stacks), stacks
    assert "value42" not in stacks


@pytest.mark.ranks(4, launchers=["torchrun"])
def test_watching_in_a_terminal_refreshes_in_place():
    def watch():
        ours, theirs = pty.openpty()
        with subprocess.Popen(command("--watch"), stdout=theirs, env={**os.environ, "TERM": "xterm"}) as watching:
            os.close(theirs)
            seen = b""
            while seen.count(b"Computing") < 2:
                seen += os.read(ours, 4096)
            watching.send_signal(2)
            assert watching.wait(30) == 0
        os.close(ours)
        return seen

    assert b"\x1b[1A" in on_rank_0(watch)  # the cursor has gone up


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to become another user")
@pytest.mark.ranks(4, launchers=["torchrun"])
def test_another_user_is_not_answered_and_no_port_is_opened():
    (address,) = (each for each in find_addresses() if each.pid == os.getpid() and each.job == current.job().identity)
    program = f"""
import os, socket
os.setuid(65534)
connection = socket.socket(socket.AF_UNIX)
connection.connect({address.name!r})
print(connection.recv(1))
"""
    assert subprocess.check_output([psutil.Process().exe(), "-S", "-c", program], timeout=30) == b"b''\n"
    for junk in b"", b"\xff\n", b'{"kind": "exec"}\n':
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address.name)
            assert connection.recv(1) == b"\n"
            connection.sendall(junk)
    ports = psutil.Process().net_connections("inet")
    assert len(on_rank_0(ask_for_json)["ranks"]) == 4
    assert psutil.Process().net_connections("inet") == ports


@on_ranks
def test_nothing_wakes_while_nobody_asks_and_nothing_is_left_after_shutdown():
    def wake_ups():
        status = "".join(open(f"/proc/self/task/{each.native_id}/status").read() for each in workers())  # noqa: SIM115
        return sum(map(int, re.findall(r"\nvoluntary_ctxt_switches:\s+(\d+)", status)))

    def is_quiet():
        before = wake_ups()
        time.sleep(1.1)
        return wake_ups() == before

    rg.init()
    for _ in range(1000):
        rg.all_reduce_(torch.ones(1))
    sync()
    assert polled(is_quiet)(5)
    rg.shutdown()
    assert os.getpid() not in [each.pid for each in find_addresses()]


@on_ranks
@doors("rg")
def test_one_warning_for_each_stall_of_the_job(door, tmp_path, monkeypatch):
    monkeypatch.setenv("RANKGROUP_WARN_AFTER", " 0.3 ")
    for_long = 1.6 if door == "hvd" else 1.3
    with entered(door, tmp_path) as calls:
        for late in 3, 0:
            for ranks in None, (2, 3), (0, 1, 2):  # all are connected, and no rank lags
                if harness.number in (ranks or range(4)):
                    calls.total(1, ranks)
            with everyones_warnings() as warnings:
                time.sleep(for_long * (harness.number == late))
                for ranks in (2, 3), (0, 1, 2):
                    if harness.number in ranks:
                        assert calls.total(1, ranks) == len(ranks)
                sync()
            assert len(warnings) == 1, warnings
            assert re.search(r"has waited \d s for rank \d, and goes on waiting: rank \d is", warnings[0]), warnings
            assert f"rank {late} is outside rankgroup, at test_asking.py" in warnings[0]


@on_ranks
def test_a_chain_of_observed_waits_is_followed_before_its_last_rank_has_posted_its_calls(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKGROUP_WARN_AFTER", "0.3")
    with (
        entered("observed", tmp_path) as calls,
        everyones_warnings() as warnings,
        current.job().communicators.observer._lock if harness.number == 3 else contextlib.nullcontext(),
    ):
        for pause in 0, 1.3:
            time.sleep(pause * (harness.number == 3))
            for ranks in (2, 3), (0, 1, 2):
                if harness.number in ranks:
                    calls.total(1, ranks)
    (warning,) = warnings
    assert "rank 3 is outside rankgroup, at test_asking.py" in warning


@pytest.mark.parametrize("text", ["0", "soon", "-1", "nan"])
def test_a_bad_patience_is_refused(text, monkeypatch):
    monkeypatch.setenv("RANKGROUP_WARN_AFTER", text)
    with pytest.raises(ValueError, match="RANKGROUP_WARN_AFTER must be a positive number"):
        rg.init()


@pytest.mark.two_hosts
@pytest.mark.ranks(4, launchers=["torchrun", "mpirun"])
def test_the_ranks_of_another_host_are_shown_too(tmp_path):
    from .test_verdicts import assert_blames, stay

    rg.barrier()
    keys = current.job().store.shared().num_keys
    if rg.rank() == 3:
        stay(f"while [ ! -e {tmp_path}/done ]; do sleep 0.1; done")
    elif rg.rank() == 0:
        asking = (
            f"sleep 2; {' '.join(command('--json'))} > {tmp_path}/json; {' '.join(command('--dump', tmp_path / 't'))}"
        )
        subprocess.Popen(f"{asking}; touch {tmp_path}/done", shell=True).returncode = 0
    rg.barrier()
    (job,) = json.loads((tmp_path / "json").read_text())["jobs"]
    assert_blames(job, "stuck", [3], stay)
    assert [each["host"] for each in job["ranks"]] == ["node-a", "node-a", "node-b", "node-b"]
    assert len([*(tmp_path / "t").iterdir()]) == 4
    before = sync(keys())[0]
    on_rank_0(ask)
    assert polled(lambda: keys() <= before)(10)
