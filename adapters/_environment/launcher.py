"""Which launcher started this process, read from its environment."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .._errors.classes import BackendUnavailableError


@dataclass(frozen=True)
class Launch:
    launcher: str  # torchrun, horovodrun (on Gloo), mpirun (horovodrun on MPI too), srun or python
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int | None = None


class _Variables(NamedTuple):
    launcher: str
    marker: str
    rank: str
    size: str
    local_rank: str
    local_size: str = ""


_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_HOROVOD = ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))

# Launchers nest (srun starts torchrun), so the innermost come first.
_KNOWN = (
    _Variables("torchrun", "TORCHELASTIC_RUN_ID", *_TORCH),
    _Variables("horovodrun", "HOROVOD_SIZE", *_HOROVOD),
    _Variables("mpirun", "OMPI_COMM_WORLD_SIZE", *_OPEN_MPI),
    _Variables("torchrun", "WORLD_SIZE", *_TORCH),  # its variables, set by hand or by a scheduler
    _Variables("mpirun", "PMI_SIZE", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A batch script has SLURM_NTASKS too, but is one process; only srun's tasks belong to a step.
    _Variables("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)

MARKERS = frozenset(names.marker for names in _KNOWN)

# For Open MPI, and for MPICH and Intel MPI.
_HOROVODRUN_COMMAND = re.compile(r"mpirun (--allow-run-as-root --tag-output -np \d+ -H|-l -np \d+ -ppn \d+ -hosts) ")


def detect(environment: Mapping[str, str] = os.environ) -> Launch:
    present = [names for names in _KNOWN if environment.get(names.marker)]
    if not present:
        return Launch("python")
    # Batch scripts often export WORLD_SIZE alone, and leave the rank to srun.
    alike = (each for each in present if environment.get(each.size) == environment.get(present[0].size))
    names = next((each for each in alike if each.rank in environment), present[0])

    def number(name: str) -> int | None:
        text = environment.get(name, "").strip()
        return int(text) if text.isdecimal() else None

    rank, size = number(names.rank), number(names.size)
    if size == 1 and names.rank not in environment:
        rank = 0
    if rank is None or size is None or rank >= size:
        found = " and ".join(f"{name}={environment.get(name)!r}" for name in (names.rank, names.size))
        raise BackendUnavailableError(
            f"{names.marker} says that {names.launcher} started this process, but {found} are not a rank "
            f"and the size of its job. Set both, or unset {names.marker} to run alone."
        )
    return Launch(names.launcher, rank, size, number(names.local_rank), number(names.local_size))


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
