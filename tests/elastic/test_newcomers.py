"""Ranks that replace lost ones, and ranks that join."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import time

import psutil
import pytest

from ..hosts.network import ADDRESSES
from ..internals import polled
from ..starting.commands import command, outcomes_of, run_nodes, started
from ..whole_jobs import expect
from .jobs import PROGRAM, assert_matches, changes, said, skip_if_torch_cannot, train

soak = pytest.mark.soak
SECRET = {"RANKGROUP_SECRET": "correct horse"}


@pytest.mark.parametrize("kind", ["horovod", *(pytest.param(kind, marks=soak) for kind in ("ddp", "fsdp"))])
def test_a_replacement_is_let_in_without_losing_a_step(kind, tmp_path):
    (tmp_path / "until").write_text("2")
    outcome = train("-n 2 --min-ranks 1 --replace 1", kind, tmp_path, "kill:step:0:5", EVERY="0")
    assert_matches(outcome, 2)
    lost, joined = changes(outcome.output)
    assert lost.startswith("rank 0 was ended by signal 9 (Killed). Going on with 1 rank")
    assert joined.startswith("a replacement joins as rank 1. Going on with 2 ranks")
    assert joined.endswith(" 0 steps lost")


@contextlib.contextmanager
def open_job(kind, folder, *options, prefix=(), **variables):
    skip_if_torch_cannot(kind)
    (folder / "until").write_text("never")
    with started(([*prefix, *command(*options, PROGRAM, kind, folder)], SECRET | variables)) as (job,):
        address = expect(job, r"--join (\S+)")[1]
        expect(job, "trains")
        yield job, address


def joining(address, kind, folder, count=1, **variables):
    return command("-n", count, "--join", address, PROGRAM, kind, folder), SECRET | variables


def test_ranks_join_only_with_the_secret_and_status_shows_it(tmp_path):
    with open_job("fsdp", tmp_path, "-n", 1) as (job, address):
        (wrong,) = run_nodes(joining(address, "fsdp", tmp_path, RANKGROUP_SECRET="wrong horse"))
        assert (wrong.status, "its RANKGROUP_SECRET differs from the job's" in wrong.output) == (2, True)
        with started(joining(f" TCP://{address} ", "fsdp", tmp_path, RANKGROUP_SECRET="correct horse\n")) as (guest,):
            pid = int(expect(guest, r'trains .*"pid": (\d+)')[1])
            jobs = json.loads(subprocess.check_output(["rankgroup", "status", "--json"]))["jobs"]
            (ours,) = (each for each in jobs if pid in [rank["pid"] for rank in each["ranks"]])
            assert "joins as rank 1. Going on with 2 ranks" in ours["changes"][-1]
            (tmp_path / "until").write_text("2")
            first, second = outcomes_of([job, guest])
    assert_matches(first, 2, [0])
    assert_matches(second, 2, [1])
    assert len(changes(first.output)) == 1


@soak
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "plain", "horovod"])
def test_a_newcomer_that_does_not_fit_is_refused_and_no_step_is_lost(kind, tmp_path):
    with open_job(kind, tmp_path, "-n", 2) as (job, address):
        (guest,) = run_nodes(joining(address, kind, tmp_path, WIDTH="9"))
        assert guest.status == 1
        assert "ExcludedError: this rank is refused, since it does not fit the job: " in guest.output, guest.output
        (tmp_path / "until").write_text("2")
        (outcome,) = outcomes_of([job])
    assert_matches(outcome, 2)
    assert [each.endswith(" 0 steps lost") for each in changes(outcome.output)] == [True, True]


@soak
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_job_outlives_the_command_that_has_joined(ending, tmp_path):
    with open_job("ddp", tmp_path, "-n", 1) as (job, address):
        with started(joining(address, "ddp", tmp_path, count=2)) as (guest,):
            expect(guest, '"size": 3')
            os.kill(guest.pid, ending)
            assert outcomes_of([guest])[0].status in (-ending, 128 + ending)
        (tmp_path / "until").write_text("1")
        assert_matches(*outcomes_of([job]), 1)


@soak
def test_a_job_without_a_secret_takes_nobody(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "until").write_text("never")
    with started((command("-n", 1, "--master-port", port, PROGRAM, "ddp", tmp_path), {})) as (job,):
        expect(job, "trains")
        (guest,) = run_nodes(joining(f"localhost:{port}", "ddp", tmp_path))
        assert (guest.status, "the job was started without RANKGROUP_SECRET" in guest.output) == (2, True)
        (tmp_path / "until").write_text("1")
        assert_matches(*outcomes_of([job]), 1)


@pytest.mark.parametrize(
    ("options", "secret", "words"),
    [
        ("--join 127.0.0.1:{port}", "", "--join needs the variable RANKGROUP_SECRET"),
        ("--join 127.0.0.1:{port}", "x", "no job answers at 127.0.0.1"),
        ("--join node0", "x", "--join must be HOST:PORT"),
        ("--join 127.0.0.1:{port} --min-ranks 2", "x", "--min-ranks is for the job itself"),
        ("-n 2 --replace many", "", "--replace must be a number"),
    ],
)
def test_bad_options_are_named(options, secret, words, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        arguments = options.format(port=unused.getsockname()[1]).split()
        (outcome,) = run_nodes((command(*arguments, PROGRAM, "ddp", tmp_path), {"RANKGROUP_SECRET": secret}))
    assert (outcome.status, words in outcome.output) == (2, True), outcome.output


@pytest.mark.two_hosts
def test_ranks_join_from_another_host_and_that_host_may_be_lost_whole(tmp_path):
    options = "-n", 2, "--master-addr", ADDRESSES["node-a"]
    with open_job("fsdp", tmp_path, *options, prefix=("on", "node-a")) as (job, address):
        words, variables = joining(address, "fsdp", tmp_path, count=2)
        with started((["on", "node-b", *words], variables)) as (guest,):
            assert polled(lambda: [each["size"] for each in said("trains", guest.output())].count(4) == 2)(90)
        (tmp_path / "until").write_text("2")
        assert_matches(*outcomes_of([job]), 2)


@soak
@pytest.mark.parametrize(
    ("kind", "route", "kills"),
    [("ddp", "", 100), ("fsdp", "", 15), ("horovod", "", 15), ("ddp", "--observe", 15)],
)
def test_kills_at_random_moments_leave_the_model_right_and_nothing_growing(kind, route, kills, tmp_path):
    """One process is spared, so that it can be measured. Each kill is followed by a join."""

    def latest():
        return said("trains", job.output())[-3:]

    def is_whole():
        return [(each["size"], psutil.pid_exists(each["pid"])) for each in latest()] == [(3, True)] * 3

    def kill_one():
        others = [each for each in psutil.Process(job.pid).children() if each.pid != spared]
        with contextlib.suppress(psutil.NoSuchProcess):
            rng.choice(others).kill()

    rng, kills = random.Random(os.environ.get("SOAK_SEED", "0")), int(os.environ.get("SOAK_KILLS", kills))
    options = "-n", 3, "--min-ranks", 1, "--replace", 1000, "--timeout", 30, *route.split()
    with open_job(kind, tmp_path, *options, HELD="1", EVERY="1") as (job, _):
        assert polled(is_whole)(90)
        spared = next(each["pid"] for each in latest() if each["rank"] == 2)
        for _ in range(kills):
            time.sleep(rng.uniform(0, 0.1))
            count = len(changes(job.output()))
            kill_one()
            assert polled(lambda: not is_whole())(30)
            if kind != "fsdp" and rng.random() < 0.4:  # again while a world forms, after the loss or for the newcomer
                wanted = count + rng.choice([1, 2])
                assert polled(lambda: len(changes(job.output())) >= wanted)(90), job.output()[-5000:]  # noqa: B023
                time.sleep(rng.uniform(0, 0.15))
                kill_one()
                time.sleep(0.2)
            assert polled(is_whole, longest_sleep=0.1)(120), job.output()[-5000:]
        supervisor = psutil.Process(job.pid)
        assert (supervisor.num_threads() < 16, supervisor.num_fds() < 100) == (True, True)
        (tmp_path / "until").write_text("3")
        (outcome,) = outcomes_of([job], timeout=300)
    assert_matches(outcome, 3)
    own = [each for each in said("trains", outcome.output) if (each["pid"], each["size"]) == (spared, 3)]
    early, late = own[2 : len(own) // 2], own[-len(own) // 3 :]
    print(len(changes(outcome.output)), "changes:", own[2], own[-1])
    for name, slack in ("fds", 0), ("threads", 0), ("memory", 8 << 20):
        assert min(each[name] for each in late) <= max(each[name] for each in early) + slack, own
