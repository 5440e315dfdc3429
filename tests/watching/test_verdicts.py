"""Planted problems, and healthy jobs that look like them, under the real command."""

import ctypes
import inspect
import json
import os
import random
import re
import shlex
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ..internals import harness, sync
from ..manual import quoted
from .doors import DOORS, ask, ask_for_json, asked_while_running, command, doors, entered, on_ranks

pytestmark = on_ranks
WITH_MESSAGES = DOORS[:3]


def load(seconds):
    time.sleep(seconds)


def compute(seconds):
    time.sleep(seconds)


def line_of(function):
    return inspect.getsourcelines(function)[1] + 1


def assert_blames(job, kind, ranks, function=None):
    verdict = job["verdict"]
    assert (verdict["kind"], verdict["ranks"]) == (kind, ranks), job
    assert function is None or (verdict["file"], verdict["line"]) == (__file__, line_of(function)), job


@doors("dist", "observed")
def test_a_straggler_is_named_with_the_line_that_only_it_is_slow_at(door, tmp_path):
    def step():
        load(0.05 * (harness.number == 2))
        compute(0.03)
        calls.total(1)

    with entered(door, tmp_path) as calls:
        job = asked_while_running(step, calls)
        assert_blames(job, "straggler", [2], load)
        assert [each["pid"] for each in job["ranks"]] == sync(os.getpid())
        assert job["sites"][0]["bytes"] == 4 * job["sites"][0]["calls"] or door == "hvd"


@doors("rg")
def test_a_rank_that_only_waits_for_the_straggler_is_not_blamed(door, tmp_path):
    def step():
        load(0.08 * (harness.number == 3))
        for ranks in (2, 3), (0, 1, 2):
            if harness.number in ranks:
                calls.total(1, ranks)

    with entered(door, tmp_path) as calls:
        assert_blames(asked_while_running(step, calls), "straggler", [3], load)


def pipeline(calls, slow):
    """Forward and back, one stage at a time, so that every stage mostly waits."""
    me = harness.number
    for before, after in (me - 1, me + 1), (me + 1, me - 1):
        if before in range(4):
            calls.recv(before)
        load(0.06 * (me == slow))
        compute(0.012)
        if after in range(4):
            calls.send(after)


@doors("observed", among=WITH_MESSAGES)
def test_the_slow_stage_of_a_pipeline(door, tmp_path):
    with entered(door, tmp_path) as calls:
        assert_blames(asked_while_running(lambda: pipeline(calls, 1), calls, steps_before=9), "straggler", [1], load)


@doors(among=WITH_MESSAGES)
def test_a_balanced_pipeline_is_healthy(door, tmp_path):
    with entered(door, tmp_path) as calls:
        assert_blames(asked_while_running(lambda: pipeline(calls, None), calls), "healthy", [])


@doors(among=["dist", "observed"])
@pytest.mark.parametrize("delay", [0.01, 0.4])
def test_ddp_waits_only_at_the_end_of_backward(door, delay, tmp_path):
    """A rank that lags by one bucket is behind for all of backward, but holds the others up only once."""

    def step():
        load(delay * (harness.number == 1))
        model(torch.ones(1, 64)).sum().backward()

    with entered(door, tmp_path) as calls:
        layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(12)))
        for layer in layers:
            layer.weight.register_hook(lambda gradient: compute(0.015))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
        job = asked_while_running(step, calls, steps_before=10)
        assert_blames(job, *(("healthy", []) if delay < 0.1 else ("straggler", [1], load)))


@doors("dist")
def test_ranks_that_take_turns_at_being_late_on_a_busy_host_are_healthy(door, tmp_path):
    def step():
        end = time.thread_time() + delays.uniform(0.002, 0.012)
        while time.thread_time() < end:
            pass
        calls.total(1)

    delays = random.Random(harness.number)
    with subprocess.Popen([sys.executable, "-c", "while True: pass" if harness.number == 0 else ""]) as noise:
        try:
            with entered(door, tmp_path) as calls:
                assert_blames(asked_while_running(step, calls, steps_before=60), "healthy", [])
        finally:
            noise.kill()


@doors(among=["dist", "observed"])
def test_a_recv_that_is_posted_early_is_no_wait(door, tmp_path):
    def step():
        work = dist.irecv(torch.ones(1), me - 1) if me % 2 else None
        compute(0.08)
        work.wait() if work else calls.send(me + 1)

    with entered(door, tmp_path) as calls:
        me = harness.number
        assert_blames(asked_while_running(step, calls), "healthy", [])


@doors(among=["rg", "observed"])
def test_a_background_thread_may_wait_for_a_message_for_ever(door, tmp_path):
    with entered(door, tmp_path) as calls:
        listener = threading.Thread(target=lambda: harness.number == 0 and calls.recv(1))
        listener.start()
        assert_blames(asked_while_running(lambda: (compute(0.1), calls.total(1)), calls), "healthy", [])
        if harness.number == 1:
            calls.send(0)
        listener.join()


@doors(among=["rg"])
def test_a_program_that_trains_on_another_thread(door, tmp_path):
    def step():
        load(0.05 * (harness.number == 2))
        calls.total(1)

    with entered(door, tmp_path) as calls:
        jobs = []
        trainer = threading.Thread(target=lambda: jobs.append(asked_while_running(step, calls, steps_before=40)))
        trainer.start()
        trainer.join()
        assert_blames(jobs[0], "straggler", [2], load)


def stay(shell):
    return subprocess.run(shell, shell=True, check=True)


def hold_the_gil(shell):
    assert ctypes.PyDLL(None).system(shell.encode()) == 0


def stop(shell):
    stay(f"kill -STOP {os.getpid()}; {shell}; kill -CONT {os.getpid()}")


def status_while(away, rank, calls, folder, seconds, *options):
    """Rank 3's peers in the world wait for it only through rank 2."""
    for _ in range(5):
        calls.total(1)
    if harness.number == rank:
        away(f"sleep {seconds}; {shlex.join(command(*options))} > {folder}/status")
    for ranks in (2, 3), (0, 1, 2):
        if harness.number in ranks:
            calls.total(1, ranks)
    sync()
    return (folder / "status").read_text()


@doors("hvd")
def test_a_stuck_rank_behind_a_chain_of_groups(door, tmp_path):
    with entered(door, tmp_path) as calls:
        (job,) = json.loads(status_while(stay, 3, calls, tmp_path, 2, "--json"))["jobs"]
        assert_blames(job, "stuck", [3], stay)
        assert [each["state"] for each in job["ranks"]] == ["waiting"] * 3 + ["computing"]


@doors(among=["dist", "observed"])
def test_a_stuck_rank_behind_a_communication_hook(door, tmp_path):
    with entered(door, tmp_path):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        model.register_comm_hook(None, allreduce_hook)
        for step in range(4):
            if (step, harness.number) == (3, 1):
                stay(f"sleep 2; {shlex.join(command('--json'))} > {tmp_path}/status")
            model(torch.ones(1, 2)).sum().backward()
        assert_blames(json.loads((tmp_path / "status").read_text())["jobs"][0], "stuck", [1], stay)


@doors("rg")
@pytest.mark.parametrize(("away", "rank", "state"), [(hold_the_gil, 3, "holding the GIL"), (stop, 0, "stopped")])
def test_a_rank_that_cannot_answer_is_shown_with_its_last_call(door, away, rank, state, tmp_path):
    with entered(door, tmp_path) as calls:
        text = status_while(away, rank, calls, tmp_path, 0.2)
        assert re.match(rf"Stuck: .* rank {rank} is {state} \(last call: \S+ at doors\.py:\d+\)\.\n", text), text
        assert f"{sync(os.getpid())[rank]}` on " in text


@doors("dist")
def test_a_deadlock(door, tmp_path):
    def ask_and_resolve():
        time.sleep(0.2)
        jobs.append(ask_for_json())
        calls.total(1, (0, 1, 2))

    with entered(door, tmp_path) as calls:
        for _ in range(5):
            calls.total(1)
        jobs, helper = [], threading.Thread(target=ask_and_resolve)
        if harness.number == 1:
            helper.start()
            calls.total(1, (0, 1))
            helper.join()
        elif harness.number != 3:
            calls.total(1, (0, 1, 2))
            calls.total(1, (0, 1)) if harness.number == 0 else None
        assert_blames(sync(jobs)[1][0], "deadlock", [0, 1])


@doors("rg", among=["rg"])
def test_the_text_is_what_the_manual_shows_and_equal_stacks_are_merged(door, tmp_path):
    def shape(text):
        return [re.sub(r"[\d.,]+|[█ ]+", "", line).split(":")[0] for line in text.splitlines()]

    def step():
        load(0.1 * (harness.number == 2))
        compute(0.01)
        calls.total(1)

    with entered(door, tmp_path) as calls:
        text = asked_while_running(step, calls, lambda: ask("--stacks"), steps_before=10)
        verdict = r"Straggler: the others spent \d+% of the last \S+ s waiting for rank 2, which spends that time at "
        assert re.match(verdict + rf"test_verdicts.py:{line_of(load)} \(time.sleep\(seconds\)\)\.\n", text), text
        assert re.search(r"\n2 .*mostly at test_verdicts.py.*\n0-1, 3 .*mostly at doors.py", text), text
        assert [shape(text)[n] for n in (0, 1, 4)] == [shape(quoted("status"))[n] for n in (0, 1, 4)]
        assert "\x1b" not in text
        assert re.search(r"Rank 0, ThreadPool.*:\n(  .*\n)*  watching/doors.py:\d+ in ask: ", text), text
