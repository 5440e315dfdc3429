"""Jobs that go on after ranks are killed or stopped."""

import re
import signal

import pytest

from ..matrix import PYTHON
from ..whole_jobs import run

PROGRAM = "tests/programs/survivors.py"


def supervised(size, least, *arguments):
    return ["rankgroup", "run", "-n", str(size), "--min-ranks", str(least), *map(str, arguments)]


def assert_finished(outcome, survivors):
    assert outcome.status == 0, outcome.output
    expected = [f"rank {rank} finished on torch in {survivors}" for rank in survivors]
    assert sorted(re.findall(r"rank \d finished .*", outcome.output)) == expected, outcome.output


@pytest.mark.soak
def test_ddp_goes_on_without_rank_0():
    status, output = run(supervised(4, 2, "tests/programs/recovering_ddp.py"), PYTHON.environment())
    assert status == 0, output
    assert "ranks [1, 2, 3] finished with the weights of one process" in output
    assert "rankgroup run: rank 0 is lost: it was ended by signal 9 (Killed)" in output
    assert "rankgroup run: the job has finished on 3 of 4 ranks" in output


@pytest.mark.parametrize(
    "launcher",
    ["mpirun", *(pytest.param(each, marks=pytest.mark.soak) for each in ("torchrun", "horovodrun-gloo"))],
    indirect=True,
)
@pytest.mark.soak
def test_inside_a_launcher(launcher):
    command = launcher.command(3, "-m", "rankgroup", "run", "--min-ranks", 2, PROGRAM, "kill", 0)
    assert_finished(run(command, launcher.environment()), [1, 2])


@pytest.mark.soak
@pytest.mark.parametrize("sharing", ["on", "off"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kill", "was ended by signal 9"), ("raise", "exited with status 1"), ("stop", "did not call recover")],
)
def test_each_lost_rank_is_reported_with_its_cause(fault, cause, sharing):
    outcome = run(supervised(4, 2, PROGRAM, fault, 0, 2), PYTHON.environment(RANKGROUP_SHARED_MEMORY=sharing))
    assert_finished(outcome, [1, 3])
    assert all(f"rankgroup run: rank {rank} is lost: it {cause}" in outcome.output for rank in (0, 2))


@pytest.mark.soak
def test_a_transfer_that_gloo_never_ends_holds_up_neither_recover_nor_exit():
    command = supervised(4, 1, PROGRAM, "stop-in-transfer", 0, 1, 2)
    assert_finished(run(command, PYTHON.environment(RANKGROUP_SHARED_MEMORY="0")), [3])


@pytest.mark.soak
@pytest.mark.parametrize("least", [2, 3])
def test_a_rank_that_hangs_but_answers_is_lost_too(least):
    outcome = run(supervised(3, least, "--timeout", 30, PROGRAM, "sleep", 1), PYTHON.environment(), timeout=120)
    assert "rankgroup run: rank 1 is lost: it did not call recover in time" in outcome.output
    if least == 2:
        assert_finished(outcome, [0, 2])
    else:
        assert outcome.status == 1


@pytest.mark.soak
def test_it_fails_below_the_minimum():
    status, output = run(supervised(2, 2, PROGRAM, "kill", 1), PYTHON.environment())
    assert status == 128 + signal.SIGKILL, output
    assert "the job has failed, with 1 of 2 ranks left and --min-ranks 2" in output


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"], indirect=True)
def test_it_fails_below_the_minimum_inside_a_launcher(launcher):
    command = launcher.command(2, "-m", "rankgroup", "run", "--min-ranks", 2, PROGRAM, "kill", 1)
    status, output = run(command, launcher.environment())
    assert status != 0
    assert "the job has failed, with 1 of 2 ranks left" in output


@pytest.mark.soak
def test_a_rank_that_is_lost_before_init_ends_the_job():
    status, output = run(supervised(2, 1, PROGRAM, "early", 1), PYTHON.environment())
    assert status == 5, output
    assert "lost before all had started" in output


@pytest.mark.parametrize(
    ("least", "backend", "message"),
    [
        ("0", "", "--min-ranks must be a number of ranks from 1 up, got '0'"),
        ("3", "", "--min-ranks is 3, but the job has only 2"),
        ("1", " MPI ", "--min-ranks needs the torch backend, but RANKGROUP_BACKEND is 'MPI'; unset it"),
    ],
)
def test_a_mistake_gets_one_line(least, backend, message):
    outcome = run(supervised(2, least, PROGRAM), PYTHON.environment(RANKGROUP_BACKEND=backend))
    assert outcome == (2, f"rankgroup run: {message}\n")


@pytest.mark.parametrize(("first", "runs"), [(1, 4), pytest.param(0, 200, marks=pytest.mark.soak)])
def test_chaos(first, runs):
    outcome = run(PYTHON.command(1, "-m", "tests.programs.chaos", first, runs), PYTHON.environment(), 60 + 15 * runs)
    assert outcome.status == 0, outcome.output
    assert outcome.output.count(" as expected") == runs
