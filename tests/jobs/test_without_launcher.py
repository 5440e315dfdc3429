"""Jobs that multiprocessing starts, and the ways in which they could turn into several jobs of one."""

import re

import pytest

from ..matrix import LAUNCHERS
from ..whole_jobs import run

PYTHON = LAUNCHERS["python"]
START_METHODS = ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.soak)]
FORK_ROUTINELY = ["fork", *(pytest.param(each, marks=pytest.mark.soak) for each in ("spawn", "forkserver"))]


def output_of(*arguments, launcher=PYTHON, status=0, timeout=90):
    command = launcher.command(1, "-m", "tests.programs.children", *arguments)
    outcome = run(command, launcher.environment(), timeout)
    assert outcome.status == status, outcome.output
    return outcome.output


def own_lines(output):
    """Without what Gloo prints on torch 2.8 to 2.10. It writes each line in pieces, which the ranks interleave."""
    from_gloo = r"\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : "
    return [line for line in re.sub(from_gloo, "", output).splitlines() if line and not line.isdecimal()]


def reports(output):
    return sorted(re.findall(r"rank \d+: size .*", output))


def one_job(size):
    return sorted(f"rank {rank}: size {size}, sum {size}, torch" for rank in range(size))


JOBS_OF_ONE = ["rank 0: size 1, sum 1, single", "rank 1: size 1, sum 1, single"]


@pytest.mark.parametrize("method", START_METHODS)
def test_the_example(method):
    outcome = run(PYTHON.command(1, "examples/spawn.py", "--ranks", 3, "--start-method", method), PYTHON.environment())
    expected = [f"rank {r} of 3: every other rank -> {s}, world -> 6" for r, s in enumerate([4, 2, 4])]
    assert (outcome.status, own_lines(outcome.output)) == (0, expected)


@pytest.mark.soak
def test_a_store_can_be_the_address_again_and_again(tmp_path):
    assert reports(output_of("by_store", "fork", 3, tmp_path / "store")) == sorted(one_job(3) * 3)


@pytest.mark.soak
def test_the_arguments_override_the_environment_and_a_parent_that_ran_alone():
    assert reports(output_of("against_the_environment", "fork", 2, "after the parent's init")) == one_job(2)


@pytest.mark.soak
def test_the_arguments_must_describe_a_running_world():
    output = output_of("world_before_init", "fork", 2)
    assert (reports(output), output.count("torch.distributed is already running")) == (one_job(2), 2)


def test_ranks_that_disagree_on_the_size_all_find_out():
    output = output_of("sizes_differ", "fork", 2)
    assert len(re.findall(r"rank 0: world_size=2 +rank 1: world_size=3", output)) == 2, output


@pytest.mark.parametrize("launcher", ["mpirun"], indirect=True)
def test_children_with_torchs_variables_form_a_job_inside_an_mpi_job_of_one(launcher):
    assert reports(output_of("by_environment", "fork", 2, launcher=launcher)) == one_job(2)


@pytest.mark.parametrize("method", FORK_ROUTINELY)
def test_a_bare_init_in_a_child_warns_and_stays_single(method):
    output = output_of("bare", method, 2)
    assert reports(output) == JOBS_OF_ONE
    assert len(re.findall(r"children.py:\d+: UserWarning: .*init\(rank=.*world_size=.*address=", output)) == 2


@pytest.mark.soak
def test_it_warns_in_a_pod_with_a_world_size_of_one_too():
    assert output_of("bare", "fork", 2, "in a pod").count("has found no job to join") == 2


@pytest.mark.parametrize(
    ("case", "warnings"), [("world_after_init", 2), pytest.param("single_on_purpose", 0, marks=pytest.mark.soak)]
)
def test_a_world_that_starts_after_init_warns_once_and_stays_single(case, warnings):
    output = output_of(case, "fork", 2)
    assert reports(output) == sorted(JOBS_OF_ONE * 2)
    assert output.count("UserWarning") == output.count("torch.distributed now has 2 ranks") == warnings


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.soak)])
def test_rank_0_outlasts_its_function_while_others_need_the_store(method):
    output = output_of("first_rank_ends_early", method, 3, "in an except block")
    assert sorted(own_lines(output)) == ["rank 1: sum 2", "rank 2: sum 2"]


@pytest.mark.soak
def test_a_child_stays_in_the_job_until_its_threads_end():
    assert reports(output_of("thread_outlives_the_function", "fork", 2)) == one_job(2)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.soak)])
def test_a_child_that_raises_is_reported_as_failed(method):
    plain = output_of("one_fails", method, 2, "plain")
    assert re.search(r"rank 1 raised (KeyError: 'no such batch'|ChildProcessError: its exit code is 1)", plain), plain
    assert "exit codes 0 1" in plain
    assert "KeyError: 'no such batch'" in output_of("one_fails", method, 2, status=1)


@pytest.mark.soak
def test_a_low_soft_limit_on_descriptors_is_raised():
    assert reports(output_of("few_descriptors", "fork", 4)) == one_job(4)


def test_every_rank_hears_of_a_hard_limit_that_is_too_low():
    output = output_of("few_descriptors", "fork", 4, "hard")
    assert len(re.findall(r"init: rank 0 cannot open .* a job of 4 ranks .*ulimit -n", output)) == 4, output


@pytest.mark.soak
def test_the_example_on_32_ranks():
    output = output_of("example", "fork", 32)
    assert "rank 2 holds 3: [0, 2] -> 4, [1, 2, 3] -> 9, world -> 528\n" in output
    assert output.count("world -> 528") == 32


@pytest.mark.soak
def test_a_slice_of_the_soak_on_32_ranks():
    output = output_of("soak", "fork", 32, 10, timeout=1200)
    print(output)
    assert int(re.search(r"(\d+) operations", output)[1]) > 400
