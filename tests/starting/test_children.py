"""The processes that a script starts under `rankgroup run`."""

import os
import sys
import textwrap

import pytest

from ..matrix import PYTHON
from ..whole_jobs import run
from .commands import command, reports

OWN_RANKS = "tests/programs/own_ranks.py"
UNUSED = "no group has used rankgroup"


def run_script(folder, text, *options, **variables):
    (folder / "script.py").write_text(textwrap.dedent(text))
    return run(command(*options, "script.py"), PYTHON.environment(**variables), cwd=folder)


@pytest.mark.parametrize(
    "ways", [("spawn", "fork"), pytest.param(("forkserver", "subprocess", "torchrun"), marks=pytest.mark.soak)]
)
def test_ranks_that_the_script_starts_are_checked(ways):
    outcome = run(command(OWN_RANKS, *ways), PYTHON.environment())
    assert [(each["total"], each["checked"]) for each in reports(outcome)] == [(2, True)] * 2 * len(ways)
    assert UNUSED not in outcome.output


@pytest.mark.parametrize(
    "way", ["fork", *(pytest.param(each, marks=pytest.mark.soak) for each in ("spawn", "torchrun"))]
)
def test_under_n_that_is_an_error(way):
    status, output = run(command("-n", 2, OWN_RANKS, way), PYTHON.environment())
    assert (status, output.count("the script starts its own ranks")) == (2, 1), output
    assert "Drop -n" in output


@pytest.mark.soak
def test_a_child_may_take_its_ranks_place():
    found = reports(run(command("-n", 2, OWN_RANKS, "wrapper"), PYTHON.environment()))
    assert [(each["total"], each["checked"]) for each in found] == [(2, True)] * 2


def test_the_script_is_told_of_no_job_and_its_children_start_as_usual(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("MARK = 'the own one'\n")
    script = """
        import os, subprocess, sys
        assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"} & os.environ.keys()
        child = "import sitecustomize as s, sys; print(s.MARK, {'torch', 'rankgroup', 'typing'} & {*sys.modules})"
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    status, output = run_script(
        tmp_path, script, PYTHONPATH=os.pathsep.join([str(site), *sys.path]), SLURM_STEP_NUM_TASKS="1", SLURM_PROCID="0"
    )
    assert (status, output.splitlines()[0], output.count(UNUSED)) == (0, "the own one set()", 1), output


@pytest.mark.soak
def test_a_job_that_has_not_used_rankgroup_is_told_so_once(tmp_path):
    status, output = run_script(tmp_path, "", "-n", 2)
    assert (status, output.count(UNUSED)) == (0, 1), output


@pytest.mark.soak
@pytest.mark.parametrize("first", ["torch", "rankgroup", "torch.distributed", "horovod.torch"])
def test_a_child_gets_the_options_whatever_it_imports_first(first, tmp_path):
    child = f"import {first}, rankgroup as rg; rg.init(); print(rg._api.current.job().settings.checks)"
    script = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    assert run_script(tmp_path, script, "--strict") == (0, "strict\n")


@pytest.mark.soak
def test_a_ranks_child_gets_our_horovod(tmp_path):
    child = "import horovod.torch as hvd; hvd.init(); print(hvd.init.__module__.partition('.')[0])"
    script = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    assert run_script(tmp_path, script, "-n", 1) == (0, "rankgroup\n")


def test_without_a_launcher_a_script_for_torchrun_runs_alone_or_is_told_how(tmp_path):
    script = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        print(dist.get_world_size(), os.environ["LOCAL_RANK"], flush=True)
        del os.environ["TORCHELASTIC_RUN_ID"]
        os.environ["ROLE_RANK" if os.environ.pop("ROLE_RANK") else ""]
    """
    status, output = run_script(tmp_path, script)
    assert (status, output.splitlines()[0]) == (1, "1 0"), output
    assert output.endswith(
        "rankgroup run: without a launcher, 'ROLE_RANK' is not set. To run as a job of one, pass -n 1\n"
    )
