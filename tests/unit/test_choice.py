"""Which launcher, which backend, and the pairs that are refused before anything starts."""

import socket
import sys

import pytest

import rankgroup as rg
from rankgroup._environment.launcher import Launch, detect
from rankgroup.torch import private

from ..matrix import ROOT

TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
HOROVODRUN = {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = {**SBATCH, "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("environment", "launch"),
    [
        ({}, Launch("python")),
        (SBATCH, Launch("python")),
        (SRUN, Launch("srun", 0, 8, 0)),
        (SRUN | MPIRUN | TORCHRUN, Launch("torchrun", 1, 2, 0)),
        (SRUN | HOROVODRUN, Launch("horovodrun", 1, 2)),
        (SRUN | MPIRUN | {"RANK": "0", "WORLD_SIZE": "2"}, Launch("mpirun", 2, 3)),
        (SRUN | {"WORLD_SIZE": "8"}, Launch("srun", 0, 8, 0)),
        ({"RANK": "3", "WORLD_SIZE": "4"}, Launch("torchrun", 3, 4)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"}, Launch("mpirun", 1, 2, 1)),
    ],
)
def test_the_innermost_launcher_is_found(environment, launch):
    assert detect(environment) == launch


@pytest.mark.parametrize(
    ("environment", "backend", "missing", "hint"),
    [
        (TORCHRUN, "horovod", None, "horovodrun -np 2"),
        (TORCHRUN, "mpi", None, "mpirun -np 2"),
        (HOROVODRUN, "mpi", None, "mpirun -np 2"),
        (HOROVODRUN, "torch", None, "MASTER_ADDR"),
        (MPIRUN, "single", None, "plain python"),
        (TORCHRUN | {"RANKGROUP_BACKEND": "single"}, None, None, "job of one"),
        (TORCHRUN | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "http"}, None, None, "a free port"),
        (MPIRUN, "mpi", "mpi4py", "pip install mpi4py"),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, None, "mpi4py", "torch backend needs mpi4py.*MASTER_ADDR"),
        (MPIRUN, None, "mpi4py", "RANKGROUP_BACKEND"),
        (HOROVODRUN, None, "horovod", "rankgroup install-horovod"),
        ({}, "nccl", None, "one of torch, horovod, mpi, single"),
        ({"RANKGROUP_BACKEND": "tensorflow"}, None, None, "RANKGROUP_BACKEND must be"),
        ({"WORLD_SIZE": "4"}, None, None, "RANK=None"),
        (SRUN | {"WORLD_SIZE": "16"}, None, None, "RANK=None"),
        ({"WORLD_SIZE": "4", "RANK": "4"}, None, None, "not a rank"),
        ({"WORLD_SIZE": "many", "RANK": "0"}, None, None, "not a rank"),
    ],
)
def test_what_cannot_work_says_how_to_fix_it(environment, backend, missing, hint, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(rg.BackendUnavailableError, match=hint):
        rg.init(backend)
    assert not rg.is_initialized()


def test_a_master_that_never_listens_is_named(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        for name, value in {**TORCHRUN, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(rg.PeerTimeoutError, match=rf"127.0.0.1:{port} \(Connection refused\)") as caught:
            rg.init(timeout=0.1)
    assert caught.value.missing == (0,)


def test_a_plain_process_acts_as_single_without_fixing_that(monkeypatch):
    assert (rg.rank(), rg.world_size(), rg.backend(), rg.is_initialized()) == (0, 1, "single", False)
    assert rg.all_gather("x") == ["x"]
    assert rg.Group([0]).native is None
    monkeypatch.setenv("RANKGROUP_BACKEND", "mpi")
    rg.init("Torch")  # the argument comes first
    try:
        assert (rg.backend(), rg.all_reduce(2), rg.Group.world().native.size()) == ("torch", 2, 1)
    finally:
        rg.shutdown()
    assert rg.backend() == "single"


def test_a_torch_without_our_private_api_is_told_which_versions_work(monkeypatch):
    monkeypatch.delattr("torch.distributed.distributed_c10d._register_pg_in_world")
    with pytest.raises(rg.BackendUnavailableError, match=r"_register_pg_in_world.*torch 2\.13 and 2\.14"):
        rg.as_process_group()
    assert f'"{private.VERSIONS}"' in (ROOT / "pyproject.toml").read_text()
