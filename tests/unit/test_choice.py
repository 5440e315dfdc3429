"""Which launcher, which backend, and the pairs that are refused before anything starts."""

import socket
import sys

import pytest

import rankgroup as rg
from rankgroup._api import backend_choice
from rankgroup._membership.launcher import Launch, detect

TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
HOROVODRUN = {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
MPIRUN_OF_ONE = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2"}
MVAPICH = {"MV2_COMM_WORLD_RANK": "3", "MV2_COMM_WORLD_SIZE": "4", "MV2_COMM_WORLD_LOCAL_RANK": "1"}
PRTERUN = {"PRTE_LAUNCHED": "1", "PMIX_RANK": "1"}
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
        (HYDRA | {"RANK": "0", "WORLD_SIZE": "1"}, Launch("mpirun", 1, 2)),  # in a pod
        (MPIRUN_OF_ONE | {"RANK": "1", "WORLD_SIZE": "2"}, Launch("torchrun", 1, 2)),
        (MPIRUN | TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}, Launch("torchrun", 0, 1, 0)),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, Launch("torchrun", 0, 1)),  # a sweep
        (PRTERUN | {"PMI_RANK": "0", "PMI_SIZE": "1"}, Launch("mpirun", 1, 2, tells_size=False)),  # in srun's shell
        (MVAPICH, Launch("mpirun", 3, 4, 1)),
        (PRTERUN, Launch("mpirun", 1, 2, tells_size=False)),
        (SRUN | PRTERUN, Launch("mpirun", 1, 2, tells_size=False)),
        (PRTERUN | {"WORLD_SIZE": "4"}, Launch("mpirun", 1, 4)),
        (SRUN | {"PMIX_RANK": "0"}, Launch("srun", 0, 8, 0)),
        ({"PMI_ID": "0", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}, Launch("mpirun", 0, 2, 0, 2, False)),
        ({"PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1", "PMI_RANK": "5"}, Launch("mpirun", 5, 6, 1, None, False)),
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
        (PRTERUN, None, "mpi4py", "pip install mpi4py.*WORLD_SIZE"),
        (PRTERUN, "single", None, "its 2 or more processes"),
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


def test_a_process_can_opt_out_of_an_mpi_job(monkeypatch):
    for name, value in (HYDRA | {"RANK": "0", "WORLD_SIZE": "1"}).items():
        monkeypatch.setenv(name, value)
    rg.init("single")
    try:
        assert (rg.rank(), rg.all_reduce(1)) == (0, 1)
    finally:
        rg.shutdown()


def test_rank_0_warns_if_nothing_can_tell_it_the_size(monkeypatch):
    monkeypatch.setenv("PMIX_RANK", "0")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    try:
        with pytest.warns(UserWarning, match="job of one.*WORLD_SIZE and MASTER_ADDR"):
            rg.init()
    finally:
        rg.shutdown()


@pytest.mark.parametrize(
    ("extra", "backend"),
    [({"MASTER_ADDR": "a"}, "torch"), ({"MASTER_ADDR": "a", "PMIX_RANK": "0"}, "mpi"), ({}, "mpi")],
)
def test_srun_without_pmi_runs_on_torch_if_it_can(extra, backend, monkeypatch):
    for name, value in (SRUN | extra).items():
        monkeypatch.setenv(name, value)
    assert backend_choice.choose(detect(), None) == backend
    if not extra:
        with pytest.raises(rg.BackendUnavailableError, match=r"--mpi=pmix.*MASTER_ADDR"):
            backend_choice.check_size("mpi", detect(), 1)


def test_a_torch_without_a_private_api_fails_only_in_what_needs_it(monkeypatch):
    monkeypatch.delattr("torch.distributed.distributed_c10d._register_process_group")
    with pytest.raises(rg.BackendUnavailableError, match=r"as_process_group.*_register_process_group.*'torch<="):
        rg.as_process_group()
    monkeypatch.undo()
    monkeypatch.delattr("torch.distributed.distributed_c10d._get_default_store")
    rg.init("torch")
    try:
        assert rg.all_gather("x") == ["x"]
    finally:
        rg.shutdown()
