"""Each way of starting a job, and the backend that must result."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from .._errors import GET_HOROVOD, GET_MPI4PY, GET_OPEN_MPI
from .._membership.launcher import MARKERS, SUPERVISOR

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

_DEFAULTS = {
    **AS_ROOT,
    "OMP_NUM_THREADS": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",  # horovodrun hides from Open MPI that ranks outnumber cores
    # Everything stays on loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

_FIXES = {
    "mpirun": GET_OPEN_MPI,
    "mpi4py": GET_MPI4PY,
    "horovodrun": GET_HOROVOD,
    "horovod": GET_HOROVOD,
}

# The variables of an enclosing job, as in a shell that srun has started. The jobs that we launch must not inherit them.
_OF_AN_OUTER_JOB = {*MARKERS, SUPERVISOR, "MASTER_ADDR", "MASTER_PORT"}


@dataclass(frozen=True)
class Launcher:
    name: str
    backend: str
    prefix: str
    programs: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    is_natural: bool = True  # whether `init` picks this backend without RANKGROUP_BACKEND

    def __str__(self) -> str:
        return self.name

    def command(self, size: int, *arguments: object, python: object = sys.executable) -> list[str]:
        prefix = [word.format(size=size, python=python) for word in self.prefix.split()]
        return [*prefix, str(python), *map(str, arguments)]

    def environment(self, **extra: str) -> dict[str, str]:
        return {
            **_DEFAULTS,
            **{name: value for name, value in os.environ.items() if name not in _OF_AN_OUTER_JOB},
            "PATH": _path(),
            "RANKGROUP_BACKEND": "" if self.is_natural else self.backend,
            **extra,
        }

    def lacks(self) -> dict[str, str]:
        """What is not installed, each with the command that installs it, in the order in which to run them."""
        missing = [name for name in self.programs if find_program(name) is None]
        missing += [name for name in self.packages if importlib.util.find_spec(name) is None]
        return {name: _FIXES[name] for name in missing}


_MPIRUN = "mpirun -np {size}"

PYTHON = Launcher("python", "single", "")
TORCHRUN = Launcher("torchrun", "torch", "{python} -m rankgroup._tools.torchrun --nproc-per-node {size} --no-python")
MPIRUN = Launcher("mpirun", "mpi", _MPIRUN, ("mpirun",), ("mpi4py",))
MPIRUN_TORCH = Launcher("mpirun-torch", "torch", _MPIRUN, ("mpirun",), ("mpi4py",), is_natural=False)
MPIRUN_HOROVOD = Launcher("mpirun-horovod", "horovod", _MPIRUN, ("mpirun",), ("horovod",), is_natural=False)
HOROVODRUN_GLOO = Launcher("horovodrun-gloo", "horovod", "horovodrun --gloo -np {size}", ("horovodrun",), ("horovod",))
HOROVODRUN_MPI = Launcher(
    "horovodrun-mpi", "horovod", "horovodrun --mpi -np {size}", ("mpirun", "horovodrun"), ("horovod",)
)

ALL = [PYTHON, TORCHRUN, MPIRUN_TORCH, MPIRUN, MPIRUN_HOROVOD, HOROVODRUN_GLOO, HOROVODRUN_MPI]


def named(names: str | list[str] | tuple[str, ...]) -> list[Launcher]:
    """From a list, or from names separated by commas. Raises `ValueError`."""
    wanted = {str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)}
    groups = {"all": ALL, "horovodrun": [each for each in ALL if each.name.startswith("horovodrun")]}
    known = {each.name: [each] for each in ALL} | groups
    if unknown := wanted - known.keys():
        raise ValueError(f"no launcher is called {', '.join(map(repr, sorted(unknown)))}; there are {', '.join(known)}")
    return [each for each in ALL if any(each in known[name] for name in wanted)]


def find_program(name: str) -> str | None:
    return shutil.which(name, path=_path())


def _path() -> str:
    """This interpreter's own launchers come first, whether or not its environment is activated."""
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
