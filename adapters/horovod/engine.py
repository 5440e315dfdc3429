"""Horovod's background loop and its process sets: starting them, and waiting for what the loop does."""

from __future__ import annotations

import atexit
import ctypes
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import horovod.torch as hvd
import torch

from .. import _exit_status, _process, _thread_pool
from .._errors import GET_HOROVOD, BackendUnavailableError
from .._membership.launcher import Launch
from .._transport.backend import GroupInfo, Members, NativeGroup
from .._transport.interface import CPU
from .._waiting import Wait, polled

_DYNAMIC = "HOROVOD_DYNAMIC_PROCESS_SETS"
_MPI_THREAD_MULTIPLE = 3

# For this long after an operation, the loop is assumed to be running. So a series of calls skips `_await_unlocked`.
_TRUSTED = 0.002
_last_completed = 0.0


def is_running() -> bool:
    return hasattr(hvd, "is_initialized") and bool(hvd.is_initialized())


def start(launch: Launch, groups: Sequence[Members] | None) -> None:
    """Start with these static process sets, or with dynamic ones."""
    if not hasattr(hvd, "init"):
        raise BackendUnavailableError(f"init: Horovod was built without torch. Run: {GET_HOROVOD}")
    if launch.is_for_mpi and not hvd.mpi_built():
        raise BackendUnavailableError(
            "init: this Horovod was built without MPI. Start the job with `horovodrun --gloo`, "
            f"or install Open MPI and run: {GET_HOROVOD}"
        )
    if hvd.mpi_built() and os.environ.get("HOROVOD_CONTROLLER", "mpi").lower() == "mpi":
        _start_mpi()
    elif shortage := _process.reserve_descriptors(descriptors_for_gloo(launch.size), f"a job of {launch.size} ranks"):
        raise BackendUnavailableError(f"init: rank {launch.rank} {shortage}.")
    before = os.environ.get(_DYNAMIC)
    os.environ[_DYNAMIC] = "1" if groups is None else "0"
    try:
        hvd.init(process_sets=[hvd.ProcessSet(members) for members in groups or ()])
    finally:
        if before is None:
            del os.environ[_DYNAMIC]
        else:
            os.environ[_DYNAMIC] = before


def descriptors_for_gloo(size: int) -> int:
    return 8 + 3 * size  # a process set has three Gloo contexts


def stop() -> None:
    hvd.shutdown()


def process_sets() -> dict[Members, Any]:
    found = {}
    for number, ranks in hvd.mpi_ops._basics._get_process_set_ids_and_ranks().items():
        process_set = hvd.ProcessSet(ranks) if number else hvd.global_process_set
        process_set.process_set_id = number
        found[tuple(ranks)] = process_set
    return found


def is_dynamic() -> bool:
    try:
        hvd.mpi_ops._basics._add_process_set_impl(list(range(hvd.size())))  # exists, so nothing is added
    except ValueError:
        return False
    return True


def run(starts: Sequence[Callable[[], int]], wait: Wait) -> list[Any]:
    """Run operations with a deadline. `hvd.synchronize` spins for ever, and starves other ranks of the CPU."""
    global _last_completed
    if time.monotonic() - _last_completed > _TRUSTED:
        _await_unlocked(wait)
    # Horovod's thread resizes the outputs, which is forbidden for tensors made in inference mode.
    with torch.inference_mode(False):
        handles = [start() for start in starts]
    wait(polled(lambda: all(map(hvd.poll, handles))))
    _last_completed = time.monotonic()
    return [hvd.synchronize(handle) for handle in handles]


def all_to_all(
    outbox: torch.Tensor, sizes: list[int], name: str, process_set: Any, wait: Wait
) -> tuple[torch.Tensor, list[int]]:
    """What arrived, joined, and the size of each member's part."""

    def start() -> Any:
        splits = torch.tensor(sizes, dtype=torch.int32, device=CPU)
        return hvd.alltoall_async(outbox, splits, name=name, process_set=process_set)

    ((joined, received),) = run([start], wait)
    return joined, received.tolist()


def _await_unlocked(wait: Wait) -> None:
    """In dynamic mode the loop holds a lock while it waits for a stopped rank.

    Starting an operation would block on that lock with the GIL held, so a helper thread tries the lock first.
    """
    wait(_thread_pool.submit(hvd.mpi_ops._basics.MPI_LIB_CTYPES.horovod_number_of_process_sets).wait)


def _start_mpi() -> None:
    """Initialise MPI before Horovod does. Otherwise Horovod finalises it at shutdown, and aborts on a restart."""
    mpi = hvd.mpi_ops._basics.MPI_LIB_CTYPES
    running, finalized = ctypes.c_int(), ctypes.c_int()
    mpi.MPI_Initialized(ctypes.byref(running))
    mpi.MPI_Finalized(ctypes.byref(finalized))
    if finalized.value:
        raise BackendUnavailableError("init: MPI has been finalised, so Horovod cannot start again here.")
    if running.value:
        return
    mpi.MPI_Init_thread(None, None, _MPI_THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
    owner = os.getpid()

    @atexit.register
    def finalize() -> None:
        # Finalize waits for every rank. Leaving without it makes mpirun end the job.
        mpi.MPI_Finalized(ctypes.byref(finalized))
        if os.getpid() == owner and not finalized.value and _exit_status.failure() is None:
            mpi.MPI_Finalize()


class SharedProcessSet(NativeGroup):
    """Horovod allows only one set of given ranks, so communicators with the same members share it.

    Every rank creates and closes all communicators in the same order, so the number of users is the same on all.
    """

    def __init__(self, members: Members, sets: dict[Members, SharedProcessSet], existing: Any = None) -> None:
        super().__init__(hvd.add_process_set(members) if existing is None else existing)
        self._members, self._sets = members, sets
        self.users = 0 if existing is None else 1  # a set that we did not add is never removed

    def close(self) -> None:
        self.users -= 1
        if self.users == 0:
            del self._sets[self._members]
            if is_running():
                hvd.remove_process_set(self._group)


def read_group(candidate: object) -> GroupInfo | None:
    """For a `ProcessSet` that the program has passed in."""
    if not isinstance(candidate, getattr(hvd, "ProcessSet", ())):
        return None
    process_set: hvd.ProcessSet = candidate
    alive = process_set.process_set_id is not None and is_running()
    return GroupInfo(process_set.ranks or (), alive, (hvd.rank(), hvd.size()) if alive else None)
