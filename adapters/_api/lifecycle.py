"""Starting, stopping, and asking about the job."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import torch

from .._waiting import DEFAULT_TIMEOUT, Timeout
from ..torch.store import TorchStore
from . import backend_choice, current
from .group import GroupLike
from .settings import ManualLaunch, Settings


def init(
    backend: str | None = None,
    *,
    groups: Iterable[GroupLike] | None = None,
    timeout: Timeout | None = DEFAULT_TIMEOUT,
    checks: bool | Literal["strict"] = True,
    allow_pickle: bool = True,
    job_ranks: Iterable[int] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    address: str | TorchStore | None = None,
    shared_memory: bool = True,
) -> None:
    """Join the job. Every rank calls it; a second call with the same arguments, or none, does nothing.

    Args:
        backend: "torch", "horovod", "mpi" or "single". By default `RANKGROUP_BACKEND`, else what the
            program has initialised, else what suits the launcher.
        groups: None allows any group at any time. A list is static mode: only these groups, the world
            and groups of one rank exist.
        timeout: The default for every call, in seconds. None means 600.
        checks: False skips mismatch detection where that saves a message. "strict" also requires the members of a
            reduction to call it from the same line, which catches a skipped call.
        allow_pickle: False refuses, in both directions, objects that would need a pickle.
        job_ranks: Each rank's id in a larger job, from which groups get their names.
        rank: With `world_size` and `address`, starts a job that has no launcher, on the torch backend. The three
            go together, and override the environment.
        world_size: The number of processes that call `init`.
        address: "host:port", where rank 0 listens while the job starts, or a torch `Store` that all ranks share,
            and that lasts until `shutdown`.
        shared_memory: False keeps every group and pair that this rank is in on the backend, even on one host.
            So does `RANKGROUP_SHARED_MEMORY=0`.

    Raises:
        BackendUnavailableError: The backend is missing or does not fit the launcher.
        MismatchError: The ranks disagree on `groups`, `checks`, `job_ranks` or `world_size`.
        AlreadyInitializedError: It is running, with other arguments.
    """
    manual = ManualLaunch.read(rank, world_size, address)
    settings = Settings.read(groups, timeout, checks, allow_pickle, job_ranks, manual, shared_memory)
    current.start(backend_choice.requested(backend, manual), settings, explicit=backend is not None)


def shutdown() -> None:
    """Leave the job: finish pending calls, tell the peers, and wait for them. It runs by itself at exit.

    What the program initialised stays up. In `except`, in a `finally` that an exception is passing through,
    or in a signal handler that interrupted a call, it only tells the peers. The rest is left to the next
    `init` or to exit, where a rank that is failing does not wait.
    """
    current.shutdown(sys.exc_info()[1])


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` not since."""
    return current.joined() is not None


def rank() -> int:
    """This process's world rank."""
    return current.job().rank


def world_size() -> int:
    """The number of ranks in the job."""
    return current.job().size


def local_rank() -> int:
    """This process's number among those on its host."""
    return current.job().topology.local_rank


def local_size() -> int:
    """The number of ranks on this process's host."""
    return len(current.job().topology.local("local_size()"))


def backend() -> str:
    """The backend's name: "torch", "horovod", "mpi" or "single"."""
    return current.job().backend.name


def device() -> torch.device:
    """This rank's accelerator, by local rank, or else the CPU."""
    return current.job().device


def dump_trace(folder: str | os.PathLike[str]) -> Path:
    """Write this rank's recent calls, without their data, to a file of its own in `folder`, and return its path.

    It does not communicate, and may be called from any thread. `rankgroup trace FOLDER` reads the files.
    """
    job = current.job()
    job.require_own_process()  # a forked child would overwrite its parent's file
    return job.communicators.recorder.dump(Path(folder).expanduser())
