"""Starting and stopping, adding and removing process sets, the timeline, and asking about the job."""

import atexit
import json
import os
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from pathlib import Path
from typing import Any, Literal

import torch

from ..._api import backend_choice, current
from ..._api.job import Job
from ..._api.settings import Settings
from ..._communicator import trace_report
from ..._communicator.ranks import read_group
from ..._communicator.trace_report import Run
from ..._errors import AlreadyInitializedError, BackendUnavailableError
from ..._membership.launcher import detect, shares_world_with_mpi
from ..._process import is_installed
from ...torch.private import has_nccl
from . import session
from .errors import unsupported
from .session import ProcessSet, is_mpi_communicator


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | Literal["dynamic"] | None = None) -> None:
    """Join the job, leaving torch.distributed and CUDA alone. `process_sets="dynamic"` allows adding sets later."""
    if session.running():
        return
    is_dynamic = isinstance(process_sets, str) and process_sets.strip().lower() == "dynamic"
    static = [] if isinstance(process_sets, str) else [*(process_sets or ())]
    if (isinstance(process_sets, str) and not is_dynamic) or not all(isinstance(each, ProcessSet) for each in static):
        raise ValueError(f"hvd.init: process_sets must be a list of ProcessSets or 'dynamic', got {process_sets!r}")
    is_dynamic |= os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS", "").strip() not in ("", "0")

    shutdown()  # what is left of a session whose job has ended
    current.start(backend_choice.requested(None, None), Settings(started_by="horovod"), explicit=False)
    job = current.job()
    try:
        _check_numbering(job)
        _guard_mpi4py(job)
        started = session.Session(job, is_dynamic=is_dynamic)
    except BaseException:
        current.release("horovod", None)
        raise
    session.latest = started
    try:
        if (is_mpi_communicator(comm) or comm) and read_group(comm, None) != started.job.world:
            raise unsupported("init(comm=...) for a part of the job", "Use a ProcessSet of those ranks.")
        for process_set in static:
            started.register(process_set)
        path = os.environ.get("HOROVOD_TIMELINE", "").strip()
        if path and path.upper() != "DYNAMIC":  # which only allows `start_timeline`
            start_timeline(path)
    except BaseException:
        shutdown()
        raise


def shutdown() -> None:
    """Pending operations fail. It leaves the job, unless another API uses that, and waits for no peer."""
    if (ending := session.latest) is None or ending.job.is_forked:
        return
    is_running = ending is session.running()
    session.latest = None
    try:
        _write_timeline(ending)
    finally:
        ending.close()
        _unguard_mpi4py()
        if is_running:
            current.release("horovod", sys.exc_info()[1])


def move_to(job: Job) -> None:
    """Go on in an elastic job's next world, with the process sets whose ranks it has."""
    ended = session.latest
    assert ended is not None
    sets = [each for each in ended.registered() if each is not session.global_process_set]
    ended.close()
    _write_timeline(ended)
    current.start(None, Settings(started_by="horovod"), explicit=False)
    session.latest = started = session.Session(job, is_dynamic=ended.is_dynamic)
    for process_set in sets:
        if max(process_set.ranks or [0]) < job.size:
            started.register(process_set)


def _check_numbering(job: Job) -> None:
    """A torch world that the script has started first decides who is in the job, but Horovod would ask the launcher."""
    launch = detect()
    is_other = launch.size > 1 and launch.tells_size and (job.rank, job.size) != (launch.rank, launch.size)
    if is_other and job.settings.started_by != "rankgroup":
        raise AlreadyInitializedError(
            f"hvd.init: {launch.launcher} started this process as rank {launch.rank} of {launch.size}, but in "
            f"torch.distributed it is rank {job.rank} of {job.size}. Call hvd.init() before init_process_group."
        )


class _RefusedImport(BackendUnavailableError, ImportError):
    """A library for which MPI is optional catches it, and does without."""


class _MpiGuard(MetaPathFinder):
    def __init__(self, problem: str) -> None:
        self._problem = problem

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "mpi4py.MPI":
            raise _RefusedImport(self._problem)


def _guard_mpi4py(job: Job) -> None:
    """Horovod scripts expect mpi4py to see Horovod's world. Where it would see a job of one, using it is refused."""
    _unguard_mpi4py()
    if job.backend.name != "mpi" and not shares_world_with_mpi(job.rank, job.size):
        problem = f"the program imports mpi4py.MPI, which would not see the job's {job.size} ranks. "
        problem += _mpi4py_advice(job.size)
        if sys.modules.get("mpi4py.MPI"):
            raise BackendUnavailableError(f"hvd.init: {problem}")
        sys.meta_path.insert(0, _MpiGuard(problem))


def _unguard_mpi4py() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _MpiGuard)]


def _mpi4py_advice(size: int) -> str:
    return f"To use mpi4py beside Horovod, start the job with: mpirun -np {size} rankgroup run {sys.argv[0]} ..."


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


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Keep rank 0's calls from now on. It writes them in the Trace Event format at `stop_timeline`, `shutdown` or exit.

    The rounds of negotiation, which take the place of Horovod's cycles, are shown whatever `mark_cycles` is.
    """
    running = session.require()
    if running.job.rank == 0:
        _write_timeline(running)
        path = Path(file_path).expanduser().absolute()
        path.touch()  # fail now, and not after the training
        running.job.communicators.recorder.start_keeping_all()
        running.timeline = path
        atexit.register(_write_timeline, running)


def stop_timeline() -> None:
    _write_timeline(session.require())


def _write_timeline(recorded: session.Session) -> None:
    if (path := recorded.timeline) and not recorded.job.is_forked:
        recorded.timeline = None
        atexit.unregister(_write_timeline)
        trace = recorded.job.communicators.recorder.stop_keeping_all()
        path.write_text(json.dumps(trace_report.timeline([Run([trace])])["traceEvents"]))


def rank() -> int:
    return session.require().rank


def size() -> int:
    return session.require().size


def local_rank() -> int:
    return session.require().job.topology.local_rank


def local_size() -> int:
    return len(session.require().job.topology.local("hvd.local_size()"))


def cross_rank() -> int:
    """This process's position among those with the same local rank."""
    job = session.require().job
    return job.topology.cross("hvd.cross_rank()").index(job.rank)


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
        raise ValueError(f"hvd.mpi_threads_supported: MPI is not enabled. {_mpi4py_advice(size())}")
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
