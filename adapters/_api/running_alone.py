"""Warnings for a process that runs as a job of one, when it was probably meant to be a rank of a larger job."""

from __future__ import annotations

import multiprocessing

from .._call_site import warn_user
from .._errors import GET_MPI4PY
from .._membership.launcher import Launch, is_torchrun_worker
from .._process import is_installed
from .manual_launch import EXAMPLE


def warn_after_init(launch: Launch) -> None:
    """For an `init` that has found no peers."""
    if not launch.tells_size and not is_installed("mpi4py"):
        warn_user(
            f"init: this process runs as a job of one, because its launcher does not say how many it has started. "
            f"Set WORLD_SIZE and MASTER_ADDR, or run: {GET_MPI4PY}"
        )
    elif not is_torchrun_worker() and multiprocessing.parent_process() is not None:
        warn_user(
            "init: this multiprocessing child has found no job to join, so it runs as a job of one. "
            f"To form one job with its siblings, call {EXAMPLE}. To run alone without this warning, pass "
            "backend='single'."
        )


def warn_of_later_world(size: int) -> None:
    warn_user(
        f"torch.distributed now has {size} ranks, but rankgroup still runs as a job of one, because its init came "
        f"first and found no job. Call rankgroup.init() after init_process_group, or call {EXAMPLE}."
    )
