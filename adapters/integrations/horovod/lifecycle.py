"""Starting and stopping, adding and removing process sets, and asking about the job."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, Literal

import torch

from ..._api import backend_choice, current
from ..._api.job import Job
from ..._api.settings import Settings
from ..._communicator.ranks import read_group
from ..._errors import AlreadyInitializedError
from ..._membership.launcher import detect, shares_world_with_mpi
from ..._process import is_installed
from ...torch.private import has_nccl
from . import mpi_guard, session, timeline
from .errors import unsupported
from .process_sets import ProcessSet, is_mpi_communicator


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | Literal["dynamic"] | None = None) -> None:
    """Join the job, leaving torch.distributed and CUDA alone. `process_sets="dynamic"` allows adding sets later."""
    if session.running():
        return
    is_dynamic = isinstance(process_sets, str)
    if isinstance(process_sets, str) and process_sets.strip().lower() != "dynamic":
        raise ValueError(f"hvd.init: process_sets must be a list of ProcessSets or 'dynamic', got {process_sets!r}")
    static = [] if isinstance(process_sets, str) else [*(process_sets or ())]
    if not all(isinstance(each, ProcessSet) for each in static):
        raise ValueError(f"hvd.init: process_sets must be a list of ProcessSets or 'dynamic', got {static!r}")
    is_dynamic |= os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS", "").strip() not in ("", "0")

    shutdown()  # what is left of a session whose job has ended
    current.start(backend_choice.requested(None, None), Settings(started_by="horovod"), explicit=False)
    job = current.job()
    try:
        _check_numbering(job)
        mpi_guard.start(job)
        started = session.Session(job, is_dynamic=is_dynamic)
    except BaseException:
        current.release("horovod", None)
        raise
    session.replace(started)
    try:
        if (is_mpi_communicator(comm) or comm) and read_group(comm, None) != started.job.world:
            raise unsupported("init(comm=...) for a part of the job", "Use a ProcessSet of those ranks.")
        for process_set in static:
            started.register(process_set)
        timeline.start_from_environment()
    except BaseException:
        shutdown()
        raise


def shutdown() -> None:
    """Pending operations fail. It leaves the job, unless another API uses that, and waits for no peer."""
    if (ending := session.latest()) is None or ending.job.is_forked:
        return
    is_running = ending is session.running()
    session.replace(None)
    try:
        timeline.finish()
    finally:
        ending.close()
        mpi_guard.stop()
        if is_running:
            current.release("horovod", sys.exc_info()[1])


def _check_numbering(job: Job) -> None:
    """A torch world that the script has started first decides who is in the job, but Horovod would ask the launcher."""
    launch = detect()
    is_other = launch.size > 1 and launch.tells_size and (job.rank, job.size) != (launch.rank, launch.size)
    if is_other and job.settings.started_by != "rankgroup":
        raise AlreadyInitializedError(
            f"hvd.init: {launch.launcher} started this process as rank {launch.rank} of {launch.size}, but in "
            f"torch.distributed it is rank {job.rank} of {job.size}. Call hvd.init() before init_process_group."
        )


def is_initialized() -> bool:
    return session.running() is not None


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Register a set of ranks. Its members must call this; the other ranks may."""
    running = _dynamic_session("add_process_set")
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.mpi_comm is not None:
        raise unsupported("add_process_set for an MPI communicator", "Pass its ranks, or give the set to hvd.init.")
    if not running.register(added):
        raise ValueError(f"hvd.add_process_set: a process set of the ranks {added.ranks} is registered already")
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """False for the global set, and for one that is not registered."""
    return bool(process_set.process_set_id) and _dynamic_session("remove_process_set").remove(process_set)


def _dynamic_session(what: str) -> session.Session:
    running = session.require()
    if not running.is_dynamic:
        raise ValueError(f"hvd.{what} needs hvd.init(process_sets='dynamic'), or HOROVOD_DYNAMIC_PROCESS_SETS=1")
    return running


def rank() -> int:
    return session.require().job.rank


def size() -> int:
    return session.require().job.size


def local_rank() -> int:
    return session.require().job.topology.local_rank


def local_size() -> int:
    return len(session.require().job.topology.local("hvd.local_size()"))


def cross_rank() -> int:
    """This process's position among those with the same local rank."""
    return session.require().job.topology.cross("hvd.cross_rank()").index(rank())


def cross_size() -> int:
    return len(session.require().job.topology.cross("hvd.cross_size()"))


def is_homogeneous() -> bool:
    """Whether all hosts have equally many ranks."""
    return session.require().job.topology.is_homogeneous


def mpi_built() -> bool:
    return is_installed("mpi4py")


def mpi_enabled() -> bool:
    """Whether mpi4py sees the same world, as it does under mpirun."""
    running = session.running()
    return running is not None and mpi_built() and shares_world_with_mpi(running.job.rank, running.job.size)


def mpi_threads_supported() -> bool:
    """rankgroup needs THREAD_MULTIPLE itself wherever it uses MPI, and mpi4py asks for it by default."""
    if not mpi_enabled():
        raise ValueError(f"hvd.mpi_threads_supported: MPI is not enabled. {mpi_guard.advice(size())}")
    return True


def gloo_built() -> bool:
    return True


def gloo_enabled() -> bool:
    return is_initialized() and not mpi_enabled()


def nccl_built() -> int:
    """1 or 0, where Horovod gives NCCL's version or 0."""
    return int(has_nccl())


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False
