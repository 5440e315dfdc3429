"""Horovod scripts expect mpi4py to see Horovod's world. Where it would see a job of one, using it is refused."""

from __future__ import annotations

import sys
from importlib.abc import MetaPathFinder

from ..._api.job import Job
from ..._errors import BackendUnavailableError
from ..._membership.launcher import shares_world_with_mpi

_MODULE = "mpi4py.MPI"


class _RefusedImport(BackendUnavailableError, ImportError):
    """A library for which MPI is optional catches it, and does without."""


class _Guard(MetaPathFinder):
    def __init__(self, size: int) -> None:
        self._size = size

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == _MODULE:
            raise _RefusedImport(_problem(self._size))


def start(job: Job) -> None:
    stop()
    if job.backend.name != "mpi" and not shares_world_with_mpi(job.rank, job.size):
        if sys.modules.get(_MODULE):
            raise BackendUnavailableError(f"hvd.init: {_problem(job.size)}")
        sys.meta_path.insert(0, _Guard(job.size))


def stop() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Guard)]


def advice(size: int) -> str:
    return f"To use mpi4py beside Horovod, start the job with: mpirun -np {size} rankgroup run {sys.argv[0]} ..."


def _problem(size: int) -> str:
    return f"the program imports {_MODULE}, which would not see the job's {size} ranks. {advice(size)}"
