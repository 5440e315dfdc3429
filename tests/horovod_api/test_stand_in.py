"""Whole Horovod scripts under `rankgroup run`."""

import json
import socket
import textwrap

import pytest

from ..matrix import PYTHON
from ..whole_jobs import run

EXAMPLE = "examples/train_horovod.py"
PRINTED = "2 ranks: loss 0.0000, weights [1.0, -2.0, 3.0]"


def run_script(folder, text, *options):
    (folder / "script.py").write_text(textwrap.dedent(text))
    return run(["rankgroup", "run", *options, "script.py"], PYTHON.environment(), cwd=folder)


@pytest.mark.parametrize("launcher", ["mpirun"], indirect=True)
@pytest.mark.soak
def test_the_example_inside_a_launcher_with_a_timeline(launcher, tmp_path):
    environment = launcher.environment(HOROVOD_TIMELINE=f" {tmp_path}/timeline.json ")
    outcome = run(launcher.command(2, "-m", "rankgroup", "run", EXAMPLE), environment)
    assert (outcome.status, outcome.output.strip()) == (0, PRINTED)
    events = json.loads((tmp_path / "timeline.json").read_text())
    assert sum(event["name"] == "hvd.allreduce" for event in events) == 41


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["horovodrun-gloo"], indirect=True)
def test_the_example_on_real_horovod(launcher):
    outcome = run(launcher.command(2, EXAMPLE), launcher.environment())
    assert outcome.status == 0
    assert PRINTED in outcome.output


def test_horovods_modules_are_ours_in_children_too_and_never_a_backend(tmp_path):
    script = """
        import importlib.util, multiprocessing, pytest
        assert importlib.util.find_spec("horovod.torch")
        import horovod, horovod.torch as hvd, horovod.torch.mpi_ops as ops
        from horovod.common.exceptions import HorovodInternalError
        from horovod.common.process_sets import ProcessSet, global_process_set
        from horovod.torch.compression import Compressor
        from horovod.torch.elastic import ElasticSampler
        import rankgroup as rg, rankgroup.integrations.horovod as ours

        def check():
            assert ops.allreduce is hvd.allreduce is ours.allreduce and horovod.__version__ == "0.28.1"

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=check)
            child.start()
            pytest.raises(ImportError, importlib.import_module, "horovod.tensorflow")
            pytest.raises(NotImplementedError, horovod.run, check, hosts="elsewhere:2")
            pytest.raises(rg.BackendUnavailableError, rg.init, "horovod")
            hvd.init()
            assert rg.backend() == "torch" and rg.Group(global_process_set).ranks == (0,)
            child.join()
            print("child", child.exitcode)
    """
    assert run_script(tmp_path, script, "-n", "1") == (0, "child 0\n")


def test_a_rank_that_ends_early_is_named(tmp_path):
    script = """
        import horovod.torch as hvd, torch
        hvd.init()
        for step in range(1 + hvd.rank()):
            hvd.allreduce(torch.ones(1), name="loss")
    """
    outcome = run_script(tmp_path, script, "-n", "2")
    assert outcome.status != 0
    assert 'allreduce "loss" on [0, 1], at script.py:5, failed' in outcome.output
    assert "rank 0 has shut down" in outcome.output


BESIDE_MPI4PY = """
    import os, horovod.torch as hvd, horovod, torch.distributed as dist
    hvd.init()
    for prefix in ("", "local_", "cross_"):
        for name in ("rank", "size"):
            assert os.environ[f"HOROVOD_{prefix}{name}".upper()] == str(getattr(hvd, prefix + name)())
    assert hvd.mpi_ops.allreduce is hvd.allreduce and horovod.common.exceptions.HorovodInternalError

    os.environ["MASTER_PORT"] = hvd.broadcast_object("{port}")  # a world for a library, at a port of its own
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()

    assert hvd.mpi_enabled() == ("OMPI_COMM_WORLD_SIZE" in os.environ)
    from mpi4py import MPI
    print("threads:", hvd.mpi_threads_supported(), "sum:", MPI.COMM_WORLD.allreduce(10 + hvd.rank()))
"""


@pytest.mark.parametrize("launcher", [pytest.param("python", marks=pytest.mark.soak), "mpirun"], indirect=True)
def test_mpi4py_sees_the_same_world_or_is_refused(launcher, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = textwrap.dedent(BESIDE_MPI4PY).replace("{port}", str(probe.getsockname()[1]))
    (tmp_path / "script.py").write_text(script)
    options = ["-n", 2] if launcher is PYTHON else []
    command = launcher.command(2, "-m", "rankgroup", "run", *options, "script.py")
    status, output = run(command, launcher.environment(), cwd=tmp_path)
    if launcher is PYTHON:
        assert status == 1
        assert "start the job with: mpirun -np 2 rankgroup run script.py" in output
    else:
        assert (status, output.count("21")) == (0, 2), output
