"""Every block of the page of recipes, as it is printed."""

import os
import re
import shlex
import sys

import pytest

from .. import manual
from ..matrix import PYTHON, ROOT
from ..whole_jobs import run
from . import slurm
from .commands import STOCK, free_port, places, reports, run_nodes

PAGE = ROOT / "docs" / "recipes.md"
HEADINGS = [
    "A script that starts its own ranks",
    "accelerate",
    "Lightning",
    "DeepSpeed",
    "Slurm",
    "Kubeflow",
    "A notebook",
]


def blocks_under(heading):
    lines = PAGE.read_text().splitlines()
    blocks = [block for block in manual.BLOCKS if block.page == PAGE]
    return [each for each in blocks if [x for x in lines[: each.line] if x.startswith("## ")][-1] == f"## {heading}"]


def commands(heading, *program):
    """With that program in place of the reader's."""
    lines = blocks_under(heading)[0].text.splitlines()
    return [[*shlex.split(line.removesuffix("train.py")), *map(str, program)] for line in lines]


def test_every_recipe_has_a_test():
    assert sum(len(blocks_under(each)) for each in HEADINGS) == len([b for b in manual.BLOCKS if b.page == PAGE]) == 8


@pytest.mark.soak
def test_a_script_that_starts_its_own_ranks():
    (command,) = commands(HEADINGS[0], "tests/programs/own_ranks.py")
    assert [each["checked"] for each in reports(run(command, PYTHON.environment()))] == [True, True]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("heading", "line", "library"),
    [
        ("accelerate", 0, "accelerate"),
        ("accelerate", 1, "accelerate"),
        ("Lightning", 0, "lightning"),
        ("Lightning", 0, "spawning_lightning"),
        ("Lightning", 1, "lightning"),
        ("DeepSpeed", 0, "deepspeed"),
    ],
)
def test_a_training_library(heading, line, library, tmp_path):
    command = commands(heading, "tests/programs/libraries.py", library, tmp_path)[line]
    first, second = reports(run(command, PYTHON.environment(), timeout=300))
    assert (first["has_rankgroup"], second["has_rankgroup"], first["weights"]) == (True, True, second["weights"])


@pytest.mark.soak
def test_slurm_and_submitit(tmp_path):
    with slurm.cluster(tmp_path) as (inside, environment):
        for command in commands("Slurm", *STOCK):
            assert places(run([*inside, *command], environment)) == [[rank, 4, rank, 4] for rank in range(4)]
        program = blocks_under("Slurm")[1].text
        status, output = run([*inside, sys.executable, "-c", program], environment, timeout=200, cwd=tmp_path)
        assert status == 0, output


@pytest.mark.soak
def test_kubeflow():
    (command,), port = commands("Kubeflow", *STOCK), free_port()

    def of_pod(index):
        master = {"MASTER_ADDR": "localhost", "MASTER_PORT": port}
        for_torchrun = {"NNODES": 2, "NODE_RANK": index, "NPROC_PER_NODE": 2, **master}
        return {"WORLD_SIZE": 4, "RANK": index, **master, **{f"PET_{name}": x for name, x in for_torchrun.items()}}

    assert places(*run_nodes((command, of_pod(0)), (command, of_pod(1)))) == [[r, 4, r % 2, 2] for r in range(4)]


def test_a_notebook(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"), connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(env={name: x for name, x in os.environ.items() if name != "PYTEST_CURRENT_TEST"})
    client, shown = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        cells = [blocks_under("A notebook")[0].text, "rg.spawn(lambda: print('from a rank') or 1 / 0, 1)"]
        replies = [client.execute_interactive(cell, timeout=90, output_hook=shown.append)["content"] for cell in cells]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [each.get("ename") for each in replies] == [None, "ZeroDivisionError"], replies
    assert re.search(r"on rank 0:.*or 1 / 0, 1\)", "".join(replies[1]["traceback"]), re.S)
    assert "from a rank\n" in "".join(each["content"].get("text", "") for each in shown)
