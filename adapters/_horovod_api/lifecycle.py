"""Starting and stopping, adding and removing process sets, and asking about the job."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal

import torch

from .._api import lifecycle
from .._environment.libraries import is_installed
from .._runtime import current
from .._runtime.ranks import read_group
from ..torch.private import has_nccl
from . import session, timeline
from .errors import unsupported
from .process_sets import ProcessSet, is_mpi_communicator


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | Literal["dynamic"] | None = None) -> None:
    """Join the job, unless `rankgroup.init` has. With `process_sets="dynamic"`, sets can be added later."""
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
    owns_job = current.joined() is None
    lifecycle.init()
    started = session.Session(current.job(), owns_job=owns_job, is_dynamic=is_dynamic)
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
    """Pending operations fail. It also leaves the job, if `hvd.init` has joined it."""
    if (ending := session.latest()) is None or ending.job.is_forked:
        return
    is_last_user = ending.owns_job and ending is session.running()
    session.replace(None)
    try:
        timeline.finish()
    finally:
        ending.close()
        if is_last_user:
            lifecycle.shutdown()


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
    """Whether the job runs on rankgroup's MPI backend."""
    running = session.running()
    return running is not None and running.job.backend.name == "mpi"


def mpi_threads_supported() -> bool:
    if not mpi_enabled():
        raise ValueError("hvd.mpi_threads_supported: this job does not run on MPI; check hvd.mpi_enabled() first")
    return True  # the backend does not start otherwise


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
