"""The matrix: each way of starting a job, and the backend that must result."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",  # horovodrun hides from Open MPI that ranks outnumber cores
    # Everything stays on loopback.
    "RES_OPTIONS": "attempts:0",  # torch asks DNS for a name at each connection to a store
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def environment(**extra):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, **_ENVIRONMENT, "PATH": path, **extra}


@dataclass(frozen=True)
class Setup:
    name: str
    backend: str
    launcher: str
    detected: bool = True  # else RANKGROUP_BACKEND asks for the backend

    def __str__(self):
        return self.name

    def command(self, size, *arguments, python=sys.executable):
        return [*self.launcher.format(size=size).split(), str(python), *map(str, arguments)]

    def environment(self, **extra):
        return environment(**{**({} if self.detected else {"RANKGROUP_BACKEND": self.backend}), **extra})


_TORCHRUN = (
    "torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "
    "--nproc-per-node {size} --no-python"
)

SINGLE = Setup("single", "single", "")
TORCHRUN = Setup("torchrun", "torch", _TORCHRUN)
MPIRUN_TORCH = Setup("mpirun_torch", "torch", "mpirun -np {size}", detected=False)
MPIRUN = Setup("mpirun_mpi", "mpi", "mpirun -np {size}")
MPIRUN_HOROVOD = Setup("mpirun_horovod", "horovod", "mpirun -np {size}", detected=False)
HOROVODRUN_GLOO = Setup("horovodrun_gloo", "horovod", "horovodrun --gloo -np {size}")
HOROVODRUN_MPI = Setup("horovodrun_mpi", "horovod", "horovodrun --mpi -np {size}")

DISTRIBUTED = [TORCHRUN, MPIRUN_TORCH, MPIRUN, MPIRUN_HOROVOD, HOROVODRUN_GLOO, HOROVODRUN_MPI]
ALL = [SINGLE, *DISTRIBUTED]

# Each launcher with its own backend: all the engines and controllers that there are.
NATURAL = [setup for setup in DISTRIBUTED if setup.detected]


def groups_for(size):
    """The world, and groups that are unsorted, overlapping, without rank 0, and of one rank."""
    return {
        1: [[0]],
        3: [[0, 1, 2], [2, 1], [1, 2, 0]],
        4: [[0, 1, 2, 3], [2, 0], [3, 1, 2], [1]],
    }[size]
