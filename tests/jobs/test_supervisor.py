"""Signals, exit statuses, leftover processes and listeners of `rankgroup run`."""

import contextlib
import ipaddress
import os
import signal
import textwrap

import psutil
import pytest

from rankgroup._tools.launchers import PYTHON, LaunchedProcess

from ..matrix import LAUNCHERS
from ..whole_jobs import expect

PRELUDE = """
import ctypes, os, pathlib, signal, subprocess, sys, time
rank = int(os.environ.get("RANK", 0))
def say(text): os.write(1, f"rank {rank} {text}\\n".encode())
def wait_for(file):
    while not os.path.exists(file): time.sleep(0.02)
"""
UPLOAD = "subprocess.Popen('while [ ! -e go ]; do sleep 0.05; done; echo uploaded', shell=True)"

soak = pytest.mark.soak


@contextlib.contextmanager
def running(folder, script, *options, launcher=PYTHON):
    (folder / "script.py").write_text(PRELUDE + textwrap.dedent(script))
    command = launcher.command(2, "-m", "rankgroup", "run", *options, "script.py")
    environment = launcher.environment()
    del environment["GLOO_SOCKET_IFNAME"]
    # Under nohup, the launcher would inherit an ignored SIGHUP and rightly leave it so.
    command = ["env", "--default-signal", *(command[2:] if launcher is PYTHON else command)]
    with LaunchedProcess(command, environment, folder) as launch:
        yield launch
        assert not launch.survivors(grace=5), launch.output()


def expect_from_both(launch, text):
    for rank in (0, 1):
        expect(launch, f"rank {rank} {text}")


@pytest.mark.parametrize("options", [["--min-ranks", 1], pytest.param([], marks=soak)])
def test_each_signal_reaches_each_rank_once_and_their_uploads_outlive_them(options, tmp_path):
    names = ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT", "SIGTERM"]
    script = f"""
        for name in {names}:
            signal.signal(getattr(signal, name), lambda number, _: say(f"got {{signal.Signals(number).name}}"))
        {UPLOAD}
        say("is ready")
        wait_for("saved")
    """
    with running(tmp_path, script, "-n", 2, *options) as launch:
        expect_from_both(launch, "is ready")
        for name in names:
            os.killpg(launch.pid, getattr(signal, name))  # as a terminal or a scheduler does
            expect_from_both(launch, f"got {name}")
        (tmp_path / "saved").touch()
        assert launch.status(20) == 0
        assert launch.output().count("got") == 2 * len(names)
        (tmp_path / "go").touch()
        expect(launch, "uploaded\nuploaded", has_ended=True)


def test_after_a_signal_a_rank_has_its_grace_even_if_another_has_died(tmp_path):
    script = """
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: (say("saves"), time.sleep(1), say("has saved")))
        say("is ready")
        time.sleep(600)
    """
    with running(tmp_path, script, "-n", 2, "--grace", 2) as launch:
        expect_from_both(launch, "is ready")
        os.kill(launch.pid, signal.SIGTERM)
        assert launch.status(20) == 128 + signal.SIGTERM
        assert launch.output().count("rank 0 saves\nrank 0 has saved\nrankgroup run: rank 0 has been killed") == 1


@pytest.mark.soak
def test_a_rank_that_exits_to_be_requeued_does_not_cut_anothers_checkpoint_short(tmp_path):
    script = """
        signal.signal(signal.SIGUSR1, lambda *_: (rank or (time.sleep(4), say("has saved")), sys.exit(99)))
        say("is ready")
        time.sleep(600)
    """
    with running(tmp_path, script, "-n", 2) as launch:
        expect_from_both(launch, "is ready")
        os.kill(launch.pid, signal.SIGUSR1)
        assert (launch.status(30), launch.output().count("has saved")) == (99, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=soak)])
def test_the_ranks_end_with_the_command(number, tmp_path):
    with running(tmp_path, "say('is ready'); time.sleep(600)", "-n", 2) as launch:
        expect_from_both(launch, "is ready")
        os.kill(launch.pid, number)
        assert launch.status(20) == (-number if number == signal.SIGKILL else 128 + number)


@pytest.mark.parametrize("leave", ["raise SystemExit(3)", "exit(3)"])
@pytest.mark.soak
def test_any_failing_exit_ends_the_job_and_that_ranks_children(leave, tmp_path):
    script = f"""
        import rankgroup
        rankgroup.init()
        if rank == 0:
            {UPLOAD}
            {leave}
        wait_for("never")
    """
    with running(tmp_path, script, "-n", 2) as launch:
        assert launch.status(60) == 3
        assert "rank 0 called sys.exit(3) at script.py:" in launch.output()


def test_a_rank_that_fails_after_the_last_call_fails_the_job(tmp_path):
    script = """
        import rankgroup, torch
        rankgroup.init()
        rankgroup.barrier()
        if rank == 0:
            torch.save({}, "no/such/folder")
    """
    with running(tmp_path, script, "-n", 2, "--min-ranks", 1) as launch:
        assert launch.status(60) == 1
        assert "no rank called recover after rank 0 was lost" in launch.output()


@soak
def test_a_last_save_that_holds_the_gil_is_not_ended_because_the_others_have_finished(tmp_path):
    script = """
        import rankgroup
        rankgroup._membership.status_store._LEAST_PATIENCE = 0
        rankgroup.init(timeout=5)
        if rank == 0:
            ctypes.PyDLL(None).sleep(15)
            say("has saved")
    """
    with running(tmp_path, script, "-n", 2, "--min-ranks", 1) as launch:
        assert (launch.status(90), launch.output()) == (0, "rank 0 has saved\n")


def listening(launch):
    connections = [each for process in launch.survivors() for each in process.net_connections("tcp")]
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


STARTS = {
    "torch": "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier(dist.new_group())",
    "ours": "import rankgroup; rankgroup.init(); rankgroup.send_recv(0, 1 - rank, 1 - rank)",
    "horovod": "import horovod.torch as hvd; hvd.init(); hvd.barrier()",
}


@pytest.mark.parametrize(
    ("start", "name", "options"),
    [
        ("torch", "python", ["-n", 2]),
        pytest.param("ours", "torchrun", [], marks=soak),  # as the doctor and the pytest plugin start it
        pytest.param("horovod", "python", ["-n", 2, "--min-ranks", 1], marks=soak),
        pytest.param("torch", "python", [], marks=soak),
    ],
)
def test_a_job_on_one_host_listens_only_on_loopback(start, name, options, tmp_path):
    script = f"{STARTS[start]}; say('is ready'); wait_for('go')"
    with running(tmp_path, script, *options, launcher=LAUNCHERS[name]) as launch:
        expect_from_both(launch, "is ready") if options or name == "torchrun" else expect(launch, "is ready")
        addresses = listening(launch)
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
        (tmp_path / "go").touch()
        assert launch.status(60) == 0
