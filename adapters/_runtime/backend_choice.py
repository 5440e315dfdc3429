"""Which backend to use, and whether it can work here."""

from __future__ import annotations

import importlib.util
import os
import sys

from .._concurrency.waiting import Wait
from .._environment.launcher import Launch, descends_from_horovodrun
from .._errors.classes import BackendUnavailableError
from .._errors.hints import GET_HOROVOD, GET_MPI4PY, GET_OPEN_MPI
from ..torch.backend import running_world

_NAMES = ("torch", "horovod", "mpi", "single")
_MPI_LAUNCHERS = ("mpirun", "srun")


def requested(argument: object) -> str | None:
    """The backend that the argument or the environment asks for."""
    source, name = "backend", argument
    if name is None:
        source, name = "RANKGROUP_BACKEND", os.environ.get("RANKGROUP_BACKEND", "").strip() or None
    if name is None:
        return None
    cleaned = name.strip().lower() if isinstance(name, str) else None
    if cleaned not in _NAMES:
        hint = " The torch backend picks Gloo or NCCL for each tensor." if cleaned in ("gloo", "nccl") else ""
        raise BackendUnavailableError(f"init: {source} must be one of {', '.join(_NAMES)}; got {name!r}.{hint}")
    return cleaned


def choose(launch: Launch, wait: Wait) -> str:
    """The backend for a program that asks for none."""
    for name in ("torch", "horovod"):
        if is_running(name):
            return name
    if launch.launcher not in _MPI_LAUNCHERS:
        return {"torchrun": "torch", "horovodrun": "horovod", "python": "single"}[launch.launcher]
    if _started_by_horovodrun(launch, wait):
        return "horovod"
    return "mpi" if is_installed("mpi4py") else "torch"


def is_running(name: str) -> bool:
    """Whether the program has initialised this library itself."""
    if name == "horovod" and sys.modules.get("horovod.torch"):
        from ..horovod import engine

        return engine.is_running()
    return name == "torch" and running_world() is not None


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def check_fit(name: str, launch: Launch) -> None:
    """Refuse a backend that is not installed, or under which each process would run as a job of one."""
    if launch.size > 1 and not (name == "torch" and is_running(name)):
        command = f"-np {launch.size} python ..."
        if name == "single":
            _refuse(name, launch, "Leave the backend out, or start one process with plain python")
        if name == "mpi" and launch.launcher not in _MPI_LAUNCHERS:
            _refuse(name, launch, f"Start it with `mpirun {command}`, or leave the backend out")
        if name == "horovod" and launch.launcher == "torchrun":
            _refuse(name, launch, f"Start it with `horovodrun {command}`, or pass backend='torch'")
    if name == "mpi":
        _require("mpi4py", name, GET_MPI4PY)
    if name == "horovod":
        _require("horovod", name, GET_HOROVOD)


def torch_bootstraps_through_mpi(launch: Launch) -> bool:
    if launch.launcher not in _MPI_LAUNCHERS or launch.size == 1 or os.environ.get("MASTER_ADDR"):
        return False
    _require("mpi4py", "torch", f"{GET_MPI4PY} (or set MASTER_ADDR to rank 0's host)")
    return True


def unloadable(name: str, error: Exception) -> BackendUnavailableError:
    hint = GET_HOROVOD if name == "horovod" else GET_OPEN_MPI
    return BackendUnavailableError(f"init: the {name} backend cannot start ({error}). Try: {hint}")


def _started_by_horovodrun(launch: Launch, wait: Wait) -> bool:
    if launch.launcher != "mpirun" or not is_installed("horovod"):
        return False
    mine = descends_from_horovodrun()
    if launch.size == 1 or launch.local_size == launch.size:
        return mine
    # Only the ranks on horovodrun's own host descend from it.
    if not is_installed("mpi4py"):
        raise BackendUnavailableError(
            "init: across hosts, the ranks need mpi4py to agree on whether horovodrun started them. "
            f"Set RANKGROUP_BACKEND to horovod or torch, or run: {GET_MPI4PY}"
        )
    from ..mpi.bootstrap import MpiBootstrap

    poll = MpiBootstrap(wait)
    votes = poll.all_gather(b"y" if mine else b"n", wait)
    poll.close(wait)
    return b"y" in votes


def _require(package: str, name: str, hint: str) -> None:
    if not is_installed(package):
        raise BackendUnavailableError(f"init: here the {name} backend needs {package}, which is missing. Run: {hint}")


def _refuse(name: str, launch: Launch, hint: str) -> None:
    raise BackendUnavailableError(
        f"init: the {name} backend cannot work under {launch.launcher}: "
        f"its {launch.size} processes would each run as a job of one. {hint}."
    )
