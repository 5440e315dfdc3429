"""`rankgroup run`."""

import re
import socket
import sys
from importlib.metadata import entry_points

import pytest

from ..matrix import LAUNCHERS, PYTHON
from ..starting.commands import command as alone
from ..starting.commands import reports
from ..whole_jobs import run

PROGRAM = "tests/programs/stock.py"


def expected(size, backend, *arguments):
    same = {"backend": backend, "total": size, "checked": size > 1, "arguments": [backend, *arguments]}
    return [{"rank": rank, "variables": [rank, size, rank, size], **same} for rank in range(size)]


def test_torch_finds_the_backend_by_its_entry_point_and_only_if_asked():
    (entry,) = entry_points(group="torch.distributed.backends", name="rankgroup")
    script = f"""if True:
        import sys, torch, torch.distributed as dist
        def start(backend):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            dist.all_reduce(torch.ones(1))
            print(backend, "rankgroup" in sys.modules and sys.modules["rankgroup"].is_initialized())
            dist.destroy_process_group()
        start("gloo")
        assert "rankgroup" not in sys.modules
        if torch.__version__ < "2.14":  # as later versions do
            __import__("pkgutil").resolve_name({entry.value!r})()
        start("rankgroup")
    """
    status, output = run([sys.executable, "-c", script], PYTHON.environment())
    assert (status, re.findall(r"^\w+ (True|False)$", output, re.M)) == (0, ["False", "True"]), output


def test_it_starts_ranks_and_leaves_the_scripts_arguments_alone():
    outcome = run(alone("-n", 2, PROGRAM, "gloo", "-n", "--strict", "a b", "--"), PYTHON.environment())
    assert reports(outcome) == expected(2, "gloo", "-n", "--strict", "a b", "--")


@pytest.mark.soak
@pytest.mark.parametrize("backend", ["nccl", "mpi", "cpu:gloo"])
def test_a_module_runs_alone_whichever_backend_it_asks_for(backend):
    outcome = run(alone("-n", 1, "-m", "tests.programs.stock", backend, "-m"), PYTHON.environment())
    assert reports(outcome) == expected(1, backend, "-m")


@pytest.mark.parametrize(
    "launcher",
    [
        "mpirun",
        *(pytest.param(each, marks=pytest.mark.soak) for each in ("torchrun", "horovodrun-gloo", "horovodrun-mpi")),
    ],
    indirect=True,
)
def test_inside_another_launcher(launcher):
    command = launcher.command(2, "-m", "rankgroup", "run", PROGRAM, "nccl")
    assert reports(run(command, launcher.environment())) == expected(2, "nccl")


@pytest.mark.soak
def test_a_script_may_choose_its_own_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        arguments = ("gloo", "--own-port", str(probe.getsockname()[1]))
    mpirun = LAUNCHERS["mpirun"]
    outcome = run(mpirun.command(2, "-m", "rankgroup", "run", PROGRAM, *arguments), mpirun.environment())
    assert reports(outcome) == expected(2, *arguments)


def test_the_options_and_a_failures_exit_status(tmp_path):
    command = alone("-n", 2, "--strict", "--timeout", 1, f"--trace-dir={tmp_path}", PROGRAM, "gloo", "--go-wrong")
    status, output = run(command, PYTHON.environment())
    assert status == 7, output
    assert output.count("caught: ") == 3
    assert "from different lines" in output
    assert re.search(r"timed out after 1 s: rank 1 is outside rankgroup, at stock.py:\d+", output)
    assert len(list(tmp_path.glob("rank*.json"))) == 2


@pytest.mark.soak
@pytest.mark.parametrize("name", ["mpirun", "horovodrun-gloo"])
def test_a_failure_before_init_ends_the_job(name):
    launcher = LAUNCHERS[name]
    status, output = run(
        launcher.command(2, "-m", "rankgroup", "run", PROGRAM, "gloo", "--raise"), launcher.environment()
    )
    assert status != 0
    assert "KeyError: 'no such file'" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "2", "missing.py"], "there is no script 'missing.py'"),
        (["python", PROGRAM], "there is no script 'python'; leave out the word python"),
        (["-m", "missing.module"], "there is no module named 'missing.module'"),
        (["-n", "0", PROGRAM], "-n must be a number of ranks from 1 up, got '0'"),
        (["-n", "two", PROGRAM], "-n must be a number of ranks from 1 up, got 'two'"),
        (["--timeout", "nan", PROGRAM], "--timeout must be a positive number of seconds, or inf, got 'nan'"),
        (["--grace", "-1", PROGRAM], "--grace must be a positive number of seconds, or inf, got '-1'"),
        (["-n", "2"], "name a script, or a module with -m"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    assert run(alone(*arguments), PYTHON.environment(RANK="0", WORLD_SIZE="2")) == (2, f"rankgroup run: {message}\n")


@pytest.mark.soak
@pytest.mark.parametrize("library", ["accelerate", "lightning", "transformers", "compiling_transformers", "deepspeed"])
def test_a_training_library_learns_what_it_learns_on_gloo(library, tmp_path):
    program, torchrun = ("tests/programs/libraries.py", library, tmp_path), LAUNCHERS["torchrun"]
    commands = [torchrun.command(2, *program), alone("-n", 2, *program), alone("-n", 2, "--observe", *program)]
    stock, ours, observed = (reports(run(command, PYTHON.environment(), timeout=400)) for command in commands)
    assert [each["has_rankgroup"] for each in stock + ours + observed] == [False] * 2 + [True] * 4
    assert [each["weights"] for each in observed] == [each["weights"] for each in stock]
    for theirs, own in zip(stock, ours, strict=True):
        assert own["weights"] == pytest.approx(theirs["weights"], rel=1e-5)
    assert ours[0]["weights"] == ours[1]["weights"]
