"""Which launcher started this process, read from its environment."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import BackendUnavailableError


@dataclass(frozen=True)
class Launch:
    # torchrun, horovodrun (on Gloo), mpirun (any launcher of MPI, horovodrun on MPI too), srun,
    # python (none), or init (none, but the arguments of `init` describe the job)
    launcher: str
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int | None = None
    tells_size: bool = True  # if False, `size` is only a lower bound, and MPI has to be asked

    @property
    def is_for_mpi(self) -> bool:
        return self.launcher in ("mpirun", "srun")


class _Variables(NamedTuple):
    launcher: str
    marker: str
    rank: str
    size: str = ""
    local_rank: str = ""
    local_size: str = ""


_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_HOROVOD = ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MVAPICH = tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA_LOCAL = ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")

_TORCHRUN = _Variables("torchrun", "TORCHELASTIC_RUN_ID", *_TORCH)
_BY_HAND = _Variables("torchrun", "WORLD_SIZE", *_TORCH)  # torchrun's variables, set by a script or a scheduler

# Launchers nest (srun starts torchrun), so the innermost come first.
_KNOWN = (
    _TORCHRUN,
    _Variables("horovodrun", "HOROVOD_SIZE", *_HOROVOD),
    _Variables("mpirun", "OMPI_COMM_WORLD_SIZE", *_OPEN_MPI),
    _BY_HAND,
    _Variables("mpirun", "PMI_ID", "PMI_ID", "", *_HYDRA_LOCAL),  # Hydra with -pmi-port
    _Variables("mpirun", "PRTE_LAUNCHED", "PMIX_RANK"),
    _Variables("mpirun", "PMI_SIZE", "PMI_RANK", "PMI_SIZE", *_HYDRA_LOCAL),
    _Variables("mpirun", "MV2_COMM_WORLD_SIZE", *_MVAPICH),
    # A batch script has SLURM_NTASKS too, but is one process; only srun's tasks belong to a step.
    _Variables("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    # srun can set these too.
    _Variables("mpirun", "PALS_RANKID", "PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    _Variables("mpirun", "PMIX_RANK", "PMIX_RANK"),
)

MARKERS = frozenset(names.marker for names in _KNOWN)

SUPERVISOR = "_RANKGROUP_SUPERVISOR"
"""The variable in which the supervisor of `rankgroup run` gives its ranks its store's host and port, and the run id."""

# One of these is set if the launcher lets MPI find the other processes.
_PMI = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID")

# For Open MPI, and for MPICH and Intel MPI.
_HOROVODRUN_COMMAND = re.compile(r"mpirun (--allow-run-as-root --tag-output -np \d+ -H|-l -np \d+ -ppn \d+ -hosts) ")


def detect(environment: Mapping[str, str] = os.environ) -> Launch:
    def number(name: str) -> int | None:
        text = environment.get(name, "").strip()
        return int(text) if text.isdecimal() else None

    present = [names for names in _KNOWN if environment.get(names.marker)]
    if not present:
        return Launch("python")
    names = present[0]
    # Variables that were set by hand may come from inside a launcher or from outside. A job of one gives way.
    if number(names.size) == 1 and _BY_HAND in present and names is not _TORCHRUN:
        if names is _BY_HAND:  # but under srun, WORLD_SIZE=1 is the usual way to ask for independent tasks
            names = next((each for each in present[1:2] if each.launcher != "srun" and number(each.size) != 1), names)
        elif (number("WORLD_SIZE") or 0) > 1 and "RANK" in environment:
            names = _BY_HAND
    size_name, size = names.size, number(names.size)
    if names.rank not in environment:  # batch scripts often export WORLD_SIZE alone, and leave the rank to the launcher
        alike = (each for each in present if not each.size or number(each.size) == size)
        names = next((each for each in alike if each.rank in environment), names)

    rank, local_rank, local_size = number(names.rank), number(names.local_rank), number(names.local_size)
    if size == 1 and names.rank not in environment:
        rank = 0
    if rank is not None and not size_name:
        return Launch(names.launcher, rank, max(rank + 1, local_size or 1), local_rank, local_size, tells_size=False)
    if rank is None or size is None or rank >= size:
        found = " and ".join(f"{name}={environment.get(name)!r}" for name in (names.rank, size_name) if name)
        raise BackendUnavailableError(
            f"{names.marker} says that {names.launcher} started this process, but {found} are not a rank "
            f"and the size of its job. Set both, or unset {names.marker} to run alone."
        )
    return Launch(names.launcher, rank, size, local_rank, local_size)


def is_torchrun_worker() -> bool:
    return _TORCHRUN.marker in os.environ


def is_supervised(launch: Launch) -> bool:
    return launch.launcher == "torchrun" and _has_supervisor()


def _has_supervisor() -> bool:
    """A launcher that a rank has started passes the variable on, but gives its own ranks another run id."""
    return os.environ.get(SUPERVISOR, "").split(maxsplit=2)[2:] == [os.environ.get(_TORCHRUN.marker)]


def shares_world_with_mpi(rank: int, size: int) -> bool:
    """Whether `MPI.COMM_WORLD` would hold this process as that rank of that many. It does not start MPI to ask."""
    if size == 1:
        return True
    if _has_supervisor():  # MPI knows the supervisors, if anyone
        return False
    others = {names.marker for names in _KNOWN if names.launcher in ("torchrun", "horovodrun")}
    launch = detect({name: value for name, value in os.environ.items() if name not in others})
    fits = launch.rank == rank and (launch.size == size or not launch.tells_size)
    return launch.is_for_mpi and fits and not is_srun_without_pmi(launch)


def is_srun_without_pmi(launch: Launch) -> bool:
    return launch.launcher == "srun" and not any(name in os.environ for name in _PMI)


def descends_from_horovodrun() -> bool:
    """On its MPI controller horovodrun sets no variable, and replaces itself with an mpirun.

    So look for an ancestor process with the mpirun command line that horovodrun generates.
    """
    import psutil

    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if _HOROVODRUN_COMMAND.match(" ".join(parent.cmdline())):
                return True
    return False
