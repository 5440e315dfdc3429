"""Ranks are lost, and the final model is that of one process."""

import os
import re
import signal

import pytest

from ..matrix import PYTHON
from ..starting.commands import command, outcomes_of, started
from ..whole_jobs import expect, run
from .jobs import PROGRAM, assert_matches, changes, said, skip_if_torch_cannot, train

soak = pytest.mark.soak


@soak
def test_the_example_ends_with_the_weights_of_one_process():
    alone = run(PYTHON.command(1, "examples/survive.py"), PYTHON.environment())
    job = run(command("-n", 4, "--min-ranks", 2, "examples/survive.py"), PYTHON.environment())
    assert (alone.status, job.status) == (0, 0), job.output
    assert alone.output.replace("1 rank", "3 rank") in job.output
    assert len(job.output.splitlines()) == 2


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        ("fsdp", ""),
        ("ddp", "--observe"),
        *(pytest.param(kind, "", marks=soak) for kind in ("ddp", "plain", "fsdp-hybrid")),
        pytest.param("fsdp", "--observe", marks=soak),
    ],
)
def test_kills_in_a_step_in_a_commit_and_at_the_end(kind, route, tmp_path):
    events = "kill:step:0:5", "kill:commit:1:12", "exit:end:0:0"
    outcome = train(f"-n 4 --min-ranks 1 {route}", kind, tmp_path, *events)
    assert_matches(outcome, 1)
    assert changes(outcome.output) == [
        "rank 0 was ended by signal 9 (Killed). Going on with 3 ranks from step 4, 1 step lost",
        "rank 1 was ended by signal 9 (Killed). Going on with 2 ranks from step 10, 2 steps lost",
        "rank 0 exited with status 3. Going on with 1 rank from step 24, 0 steps lost",
    ]
    assert [line for line in outcome.output.splitlines() if not re.match(r"rankgroup run: |\w+ \{", line)] == []


@soak
@pytest.mark.parametrize("sharing", ["on", "off"])
@pytest.mark.parametrize(("kind", "where"), [("ddp", "top"), ("ddp", "keep"), ("fsdp", "top"), ("fsdp", "keep")])
def test_a_kill_while_the_next_world_starts(kind, where, sharing, tmp_path):
    events = "kill:step:0:5", f"kill:{where}:1:1"  # that rank holds no copy of rank 0's shard
    outcome = train("-n 4 --min-ranks 2", kind, tmp_path, *events, RANKGROUP_SHARED_MEMORY=sharing, WORKERS="1")
    assert_matches(outcome, 2)


@soak
def test_a_kill_while_the_others_wait_to_connect_gloo(tmp_path):
    outcome = train("-n 4 --min-ranks 2 --observe", "ddp", tmp_path, "kill:step:0:5", "kill:init:2:0")
    assert_matches(outcome, 2)


@soak
def test_a_shard_whose_holders_are_both_lost_is_an_error_on_all_ranks(tmp_path):
    outcome = train("-n 4 --min-ranks 2 --replace 9", "fsdp", tmp_path, "kill:step:0:5", "kill:top:0:1")
    assert (outcome.status, "refused" in outcome.output) == (1, False)
    assert len(re.findall(r"\[rank\d\]: \S*Error: .*every rank that held a shard of model", outcome.output)) == 2


@soak
def test_tensor_parallel_shards_are_cut_anew_for_a_replacement(tmp_path):
    assert_matches(train("-n 4 --replace 1", "fsdp-tp", tmp_path, "kill:step:1:5"), 4)


@soak
@pytest.mark.parametrize(("kind", "route"), [("ddp", ""), ("ddp", "--observe"), ("horovod", "")])
def test_a_rank_that_hangs_is_left_behind_at_the_timeout(kind, route, tmp_path):
    outcome = train(f"-n 3 --min-ranks 2 --timeout 8 {route}", kind, tmp_path, "stop:step:0:5")
    assert_matches(outcome, 2)
    assert changes(outcome.output)[0].startswith("rank 0 has not come within the timeout. Going on with 2 ranks")


@soak
@pytest.mark.parametrize("kind", ["ddp", "horovod"])
def test_an_exception_is_not_retried(kind, tmp_path):
    outcome = train("-n 2 --min-ranks 1 --replace 3", kind, tmp_path, "raise:step:1:5")
    assert (outcome.status, changes(outcome.output)) == (1, [])
    assert "[rank1]: ValueError: a bug in the program" in outcome.output
    assert len(said("trains", outcome.output)) == 2


@soak
def test_below_the_minimum_it_waits_for_replacements_and_then_fails_with_the_first_cause(tmp_path):
    outcome = train("-n 2 --replace 3", "ddp", tmp_path, "exit:step:1:5", REPLACEMENTS_FAIL="1")
    assert outcome.status == 3, outcome.output
    assert "with 1 of 2 ranks left and --min-ranks 2. The first cause: rank 1 exited with status 3" in outcome.output
    assert re.findall(r"The next starts in (\d) s", outcome.output) == ["1", "2"]
    assert len(said("event", outcome.output)) == 4


@pytest.mark.parametrize("step", [pytest.param(3, marks=soak), 7])
def test_a_model_from_outside_the_function_goes_back_to_its_commit_without_the_failed_steps_gradients(step):
    """Step 3 comes before the first of the program's commits."""
    outcome = run(command("-n", 2, "--min-ranks", 1, "tests/programs/outer_model.py", step), PYTHON.environment())
    assert (outcome.status, len(changes(outcome.output))) == (0, 1), outcome.output


@soak
def test_a_rank_that_stops_after_the_last_call_is_left_behind(tmp_path):
    assert_matches(train("-n 2 --min-ranks 1 --timeout 4", "ddp", tmp_path, "stop:end:1:0"), 1)


@soak
def test_a_rank_that_comes_just_after_the_timeout_stays(tmp_path):
    outcome = train("-n 2 --min-ranks 1 --timeout 4", "ddp", tmp_path, "sleep:step:1:5")
    assert_matches(outcome, 2)
    assert changes(outcome.output)[0].startswith("rank 1 came late. Going on with 2 ranks")


@soak
def test_a_rank_that_exits_with_0_in_the_middle_is_replaced(tmp_path):
    assert_matches(train("-n 2 --replace 1", "ddp", tmp_path, "quit:step:1:5"), 2)


@soak
def test_a_signal_ends_the_job_and_nothing_is_replaced(tmp_path):
    (tmp_path / "until").write_text("9")
    with started((command("-n", 2, "--min-ranks", 1, "--replace", 5, PROGRAM, "ddp", tmp_path), {})) as (launch,):
        expect(launch, "trains")
        os.kill(launch.pid, signal.SIGTERM)
        (outcome,) = outcomes_of([launch], timeout=20)
    assert (outcome.status, changes(outcome.output)) == (128 + signal.SIGTERM, [])


@soak
def test_replace_never_runs_a_program_that_is_not_elastic_a_second_time():
    outcome = run(command("-n", 3, "--replace", 2, "tests/programs/mistakes.py", "kill"), PYTHON.environment())
    assert outcome.status != 0
    assert outcome.output.count("line of usual") == 2


@soak
@pytest.mark.parametrize("launcher", ["python", "torchrun", "mpirun", "horovodrun-gloo"], indirect=True)
def test_under_another_launcher_the_function_runs_once(launcher, tmp_path):
    skip_if_torch_cannot("fsdp")
    size = 1 if launcher.name == "python" else 2
    assert_matches(run(launcher.command(size, PROGRAM, "fsdp", tmp_path), launcher.environment()), size)


@soak
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"], indirect=True)
def test_inside_a_launcher(launcher, tmp_path):
    inner = "-m", "rankgroup", "run", "--replace", 1, PROGRAM, "ddp", tmp_path, "kill:step:0:5"
    assert_matches(run(launcher.command(2, *inner), launcher.environment()), 2)
