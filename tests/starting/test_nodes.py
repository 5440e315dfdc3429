"""`rankgroup run -n` as one of several commands of a job. Here they share a host; `tests/hosts` has two."""

import os
import signal
import textwrap

import pytest

from rankgroup._tools.run_variables import _of_slurm_step

from ..matrix import LAUNCHERS, PYTHON
from ..whole_jobs import expect, run
from .commands import STOCK, command, free_port, outcomes_of, places, run_nodes, started


def node(number, port, *arguments, count=2, nnodes=2):
    options = ("--nnodes", nnodes, "--node_rank", number, "--master-addr", "localhost", f"--master_port={port}")
    return command("--nproc-per-node", count, *options, *arguments), {}


@pytest.mark.soak
def test_torchruns_options_with_a_late_node_that_has_fewer_ranks():
    port = free_port()
    with started(node(0, port, *STOCK)) as (first,):
        expect(first, f"rankgroup run: node 0 of 2 is waiting for node 1 at localhost:{port}")
        with started(node(1, port, *STOCK, count=1)) as (second,):
            assert places(*outcomes_of([first, second])) == [[0, 3, 0, 2], [1, 3, 1, 2], [2, 3, 0, 1]]


def of_srun(task):
    names = {"STEP_NUM_TASKS": 2, "PROCID": task, "LOCALID": task, "STEP_NODELIST": "node7", "JOB_ID": os.getpid()}
    return {f"SLURM_{name}": value for name, value in names.items()}


def test_inside_a_launcher_of_two_there_are_twice_as_many():
    outcomes = run_nodes(*[(command("-n", 2, *STOCK), of_srun(task)) for task in (0, 1)])
    assert places(*outcomes) == [[rank, 4, rank, 4] for rank in range(4)]


@pytest.mark.soak
@pytest.mark.parametrize("name", ["mpirun", "torchrun", "horovodrun-gloo"])
def test_so_too_inside_a_real_one(name):
    launcher = LAUNCHERS[name]
    outcome = run(launcher.command(2, "-m", "rankgroup", "run", "-n", 2, *STOCK), launcher.environment())
    assert places(outcome) == [[rank, 4, rank, 4] for rank in range(4)]


@pytest.mark.soak
@pytest.mark.parametrize("way", ["WORLD_SIZE", "PET"])
def test_a_schedulers_variables_with_n(way):
    port = free_port()
    names = ("WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT")
    names = names if way == "WORLD_SIZE" else ("PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT")
    nodes = [
        (command("-n", 2, *STOCK), dict(zip(names, (2, f" {n} ", "127.0.0.1", port), strict=True))) for n in (0, 1)
    ]
    assert [place[:2] for place in places(*run_nodes(*nodes))] == [[rank, 4] for rank in range(4)]


@pytest.mark.soak
def test_an_option_that_only_torchrun_has_is_passed_on():
    options = (
        "--rdzv-backend",
        "c10d",
        "--rdzv_endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
        "--max-restarts=0",
    )
    assert places(run(command("-n", 2, *options, *STOCK), PYTHON.environment())) == [[0, 2, 0, 2], [1, 2, 1, 2]]


@pytest.mark.soak
def test_so_too_inside_a_launcher_and_beside_an_exported_size():
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 4}
    nodes = [(command("-n", 2, "--max-restarts", 0, *STOCK), of_srun(task) | master) for task in (0, 1)]
    assert places(*run_nodes(*nodes)) == [[rank, 4, rank % 2, 2] for rank in range(4)]
    assert len(places(*run_nodes((command("-n", 2, "--max-restarts", 0, *STOCK), {})))) == 2


@pytest.mark.soak
def test_nodes_that_disagree_on_their_number():
    port = free_port()
    for status, output in run_nodes(node(0, port, *STOCK), node(1, port, *STOCK, nnodes=3)):
        assert status == 2
        assert "--nnodes" in output


WAITING = """
    import os, sys, time, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    os.write(1, b"ready\\n")
    sys.exit(5) if sys.argv[1] == os.environ["RANK"] else time.sleep(float(sys.argv[2 + dist.get_rank()]))
"""


@pytest.mark.soak
def test_a_rank_that_fails_ends_every_node_with_its_status(tmp_path):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(WAITING))
    port = free_port()
    outcomes = run_nodes(*[node(number, port, script, 1, 600, 600, count=1) for number in (0, 1)])
    assert [each.status for each in outcomes] == [5, 5]


@pytest.mark.soak
@pytest.mark.parametrize("killed", [0, 1])
def test_a_node_that_is_killed_ends_the_other(killed, tmp_path):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(WAITING))
    port = free_port()
    with started(*[node(number, port, script, "none", 600, 600, count=1) for number in (0, 1)]) as launches:
        for launch in launches:
            expect(launch, "ready")
        os.kill(launches[killed].pid, signal.SIGKILL)
        assert outcomes_of(launches)[1 - killed].status == 1


@pytest.mark.parametrize(
    ("hosts", "address"), [("gpu[08-11],big3", "gpu08"), ("a,b", "a"), ("r[1,3]n[2-4]", "r1n2"), ("one", "127.0.0.1")]
)
def test_the_first_host_of_a_slurm_step(hosts, address, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", hosts)
    assert _of_slurm_step()["MASTER_ADDR"] == address


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ("-n 2", {"PET_NNODES": "2"}, "PET_NNODES=2 needs --node-rank or PET_NODE_RANK, from 0 to 1"),
        ("--nnodes 2 --node-rank 1", {}, "--nnodes 2 needs --master-addr, PET_MASTER_ADDR or MASTER_ADDR"),
        ("--nnodes 2 --node-rank 2", {}, "--node-rank 2 is too high for --nnodes 2"),
        ("-n 2 --node-rank 1", {}, "--node-rank 1 is too high for a job of one host; pass --nnodes"),
        ("--nnodes 3", of_srun(1), "--nnodes 3 is given, but srun makes this process one of 2"),
        ("--node-rank 0", of_srun(1), "--node-rank 0 is given, but srun makes this process number 1"),
        ("-n 2 --nnodes 3", {"RANK": 0, "WORLD_SIZE": 2}, "--nnodes 3 is given, but RANK=0 and WORLD_SIZE=2 make"),
        ("--standalone --nnodes 2", {}, "--standalone is for one host, but --nnodes 2 is given"),
        ("", {"PET_NPROC_PER_NODE": "many"}, "PET_NPROC_PER_NODE must be a number of ranks from 1 up, got 'many'"),
        ("--master-port 70000", {}, "--master-port must be a port from 1 to 65535, got '70000'"),
        ("-n 2", {"WORLD_SIZE": 3}, "WORLD_SIZE=3 is set, but -n 2 on 1 node(s) makes 2 ranks"),
        ("-n 2 --tee 3", of_srun(1), "with torchrun's own options, several nodes need --master-addr"),
        ("-m -n 2", {}, "-m must be followed by the module, got -n"),
        ("--no_python", {}, "torchrun's --no-python is not supported"),
        ("--tee 3 --grace 1", {}, "--grace is not for torchrun"),
        ("-n 2 -m torch.distributed.run", {}, "torch.distributed.run starts ranks itself; drop -n"),
    ],
)
def test_bad_settings_are_named_at_once(options, variables, message):
    ((status, output),) = run_nodes((command(*options.split(), *STOCK), variables))
    assert (status, output[: 15 + len(message)], output.count("\n")) == (2, f"rankgroup run: {message}", 1)
