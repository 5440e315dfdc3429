"""Which backend to use, and whether it can work here."""

import os

from .._errors import GET_HOROVOD, GET_MPI4PY, GET_OPEN_MPI, BackendUnavailableError
from .._membership.launcher import Launch, descends_from_horovodrun, is_srun_without_pmi, is_supervised
from .._process import is_imported, is_installed
from .._waiting import Wait
from ..torch.backend import running_world
from .settings import ManualLaunch

_NAMES = ("torch", "horovod", "mpi", "single")


def requested(argument: object, manual: ManualLaunch | None) -> str | None:
    """The backend that the argument or the environment asks for."""
    source, name = "backend", argument
    if name is None and manual is None:
        source, name = "RANKGROUP_BACKEND", os.environ.get("RANKGROUP_BACKEND", "").strip() or None
    if name is None:
        return "torch" if manual else None
    cleaned = name.strip().lower() if isinstance(name, str) else None
    if cleaned not in _NAMES:
        hint = " The torch backend picks Gloo or NCCL for each tensor." if cleaned in ("gloo", "nccl") else ""
        raise BackendUnavailableError(f"init: {source} must be one of {', '.join(_NAMES)}; got {name!r}.{hint}")
    if manual and cleaned != "torch" and (cleaned, manual.world_size) != ("single", 1):
        raise BackendUnavailableError(
            f"init: rank, world_size and address start a job on the torch backend, not on {cleaned}. "
            "Leave the backend out, or leave these three out and use a launcher."
        )
    return cleaned


def choose(launch: Launch, wait: Wait) -> str:
    """The backend for a program that asks for none."""
    for name in ("torch", "horovod"):
        if is_running(name):
            return name
    if not launch.is_for_mpi:
        return {"torchrun": "torch", "horovodrun": "horovod", "python": "single"}[launch.launcher]
    if _started_by_horovodrun(launch, wait):
        return "horovod"
    if launch.size > 1 and is_srun_without_pmi(launch) and os.environ.get("MASTER_ADDR"):
        return "torch"
    return "mpi" if is_installed("mpi4py") else "torch"


def is_running(name: str) -> bool:
    """Whether the program has initialised this library itself."""
    if name == "horovod" and is_imported("horovod.torch"):
        from ..horovod import engine

        return engine.is_running()
    return name == "torch" and running_world() is not None


def check_fit(name: str, launch: Launch) -> None:
    """Refuse a backend that is not installed, or under which each process would run as a job of one."""
    if is_supervised(launch) and launch.size > 1 and name != "torch":
        raise BackendUnavailableError(
            f"init: under `rankgroup run` with -n or --min-ranks, the backend must be torch, not {name}. Leave it out."
        )
    if launch.size > 1 and not (name == "torch" and is_running(name)):
        command = f"-np {launch.size if launch.tells_size else 'N'} python ..."
        if name == "single" and os.environ.get("WORLD_SIZE", "").strip() != "1":  # both together are deliberate
            _refuse(name, launch, "Leave the backend out, or start one process with plain python")
        if name == "mpi" and not launch.is_for_mpi:
            _refuse(name, launch, f"Start it with `mpirun {command}`, or leave the backend out")
        if name == "horovod" and launch.launcher == "torchrun":
            _refuse(name, launch, f"Start it with `horovodrun {command}`, or pass backend='torch'")
    if name == "mpi":
        _require("mpi4py", name, GET_MPI4PY)
    if name == "horovod":
        _require("horovod", name, GET_HOROVOD)


def check_running_world(launch: Launch) -> None:
    """`rank` and `world_size` must describe the world that the program has started, if it has started one."""
    if (world := running_world()) is not None and (world.rank(), world.size()) != (launch.rank, launch.size):
        raise ValueError(
            f"init: got rank={launch.rank} and world_size={launch.size}, but torch.distributed is already running, "
            f"with rank {world.rank()} of {world.size()}. Leave rank, world_size and address out to use that world."
        )


def torch_bootstraps_through_mpi(launch: Launch) -> bool:
    if not launch.tells_size:
        if launch.size > 1:
            _require("mpi4py", "torch", f"{GET_MPI4PY} (or set WORLD_SIZE, and MASTER_ADDR to rank 0's host)")
        return is_installed("mpi4py")
    if not launch.is_for_mpi or launch.size == 1 or os.environ.get("MASTER_ADDR"):
        return False
    _require("mpi4py", "torch", f"{GET_MPI4PY} (or set MASTER_ADDR to rank 0's host)")
    return True


def check_size(name: str, launch: Launch, found: int) -> None:
    """Refuse to go on if the backend sees another job than the launcher has started."""
    if found == launch.size or (found > launch.size and not launch.tells_size):
        return
    hint = "Use the launcher of the MPI that mpi4py and Horovod were built with"
    if is_srun_without_pmi(launch):
        hint = "Pass --mpi=pmix to srun, or set MASTER_ADDR to rank 0's host and use the torch backend"
    raise BackendUnavailableError(
        f"init: {launch.launcher} started {_count(launch)} processes, but the {name} backend finds {found}. {hint}."
    )


def unloadable(name: str, error: Exception) -> BackendUnavailableError:
    hint = GET_HOROVOD if name == "horovod" else GET_OPEN_MPI
    return BackendUnavailableError(f"init: the {name} backend cannot start ({error}). Try: {hint}")


def _started_by_horovodrun(launch: Launch, wait: Wait) -> bool:
    if launch.launcher != "mpirun" or not launch.tells_size or not is_installed("horovod"):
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
    from ..mpi.backend import MpiBootstrap

    poll = MpiBootstrap(wait)
    votes = poll.all_gather(b"y" if mine else b"n", wait)
    poll.close(wait)
    return b"y" in votes


def _require(package: str, name: str, hint: str) -> None:
    if not is_installed(package):
        raise BackendUnavailableError(f"init: here the {name} backend needs {package}, which is missing. Run: {hint}")


def _count(launch: Launch) -> str:
    return str(launch.size) if launch.tells_size else f"{launch.size} or more"


def _refuse(name: str, launch: Launch, hint: str) -> None:
    raise BackendUnavailableError(
        f"init: the {name} backend cannot work under {launch.launcher}: "
        f"its {_count(launch)} processes would each run as a job of one. {hint}."
    )
