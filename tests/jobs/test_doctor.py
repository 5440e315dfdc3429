"""`rankgroup doctor`."""

import json
import os
import sys

import pytest

from ..whole_jobs import run

IN_SRUNS_SHELL = {"SLURM_STEP_NUM_TASKS": "1"}


def doctor(*arguments, **environment):
    return run([sys.executable, "-m", "rankgroup", "doctor", *arguments], {**os.environ, **environment}, timeout=300)


@pytest.mark.parametrize("names", ["python,mpirun", pytest.param("all", marks=pytest.mark.soak)])
def test_what_works(names):
    status, output = doctor("--json", "--launchers", names, **IN_SRUNS_SHELL, RANKGROUP_SHARED_MEMORY="")
    report = json.loads(output)
    assert status == 0
    assert [each["works"] for each in report["launchers"]] == [True] * (7 if names == "all" else 2)
    keys = ["launcher", "backend", "works", "problem", "mend", "output", "gpu_route", "cpu_route", "cpu_route_reason"]
    assert list(report["launchers"][0]) == keys
    assert [each["cpu_route"] for each in report["launchers"]][:2] == ["none", "shared memory"]
    routes = {each["backend"]: each["gpu_route"] for each in report["launchers"]}
    assert routes.items() <= {"single": "none", "torch": "nccl", "mpi": "nccl", "horovod": "host"}.items()
    needs_leave = os.geteuid() == 0 and "OMPI_ALLOW_RUN_AS_ROOT" not in os.environ
    assert ("export OMPI_ALLOW_RUN_AS_ROOT=1" in output) == needs_leave
    assert (report["versions"]["horovod"], report["versions"]["mpirun"][:8]) == ("0.28.1", "Open MPI")


@pytest.mark.soak
def test_it_says_why_shared_memory_is_not_in_use():
    status, output = doctor("--launchers", "mpirun", RANKGROUP_SHARED_MEMORY=" Off ")
    assert status == 0
    assert "talk through the backend and not shared memory, because on rank 0 it is turned off, by init(" in output


@pytest.mark.soak
def test_what_is_missing_or_broken_gets_its_fix(tmp_path):
    broken = tmp_path / "mpirun"
    broken.write_text('#!/bin/sh\nshift 2\n"$@"\n')  # starts one process, with no MPI about it
    broken.chmod(0o755)
    status, output = doctor("--launchers", "mpirun", PATH=str(tmp_path))
    assert status == 1
    assert "mpirun           mpi      its ranks did not give the right answer\n" in output

    broken.write_text("#!/no/such/shell")
    assert "it cannot be started" in doctor("--launchers", "mpirun", PATH=str(tmp_path)).output

    broken.unlink()
    status, output = doctor("--launchers", "mpirun", PATH=str(tmp_path))
    assert status == 1
    assert "mpirun not found\n                          Run: apt-get install openmpi-bin" in output


@pytest.mark.soak
def test_without_a_gpu_it_says_so():
    status, output = doctor("--gpu", CUDA_VISIBLE_DEVICES="")
    assert status == 1
    assert "torchrun: torch sees no GPU" in output
