"""Making communicators. MPI itself cannot be started twice, so mpi4py stops it, at exit."""

from __future__ import annotations

from mpi4py import MPI
from mpi4py.run import set_abort_status

from .._base.backend import Backend, Blueprint, Channel
from .._base.errors import BackendUnavailableError
from .._base.waiting import Wait
from .bootstrap import duplicate_world
from .channel import MpiChannel


def ensure_started() -> None:
    if MPI.Is_finalized():
        raise BackendUnavailableError("init: MPI has been finalised, and cannot start again in this process.")
    if not MPI.Is_initialized():
        raise BackendUnavailableError(
            "init: mpi4py was told not to initialise MPI. Call MPI.Init_thread() before rankgroup.init()."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise BackendUnavailableError(
            "init: MPI was initialised without THREAD_MULTIPLE. Leave mpi4py.rc.thread_level and "
            "MPI4PY_RC_THREAD_LEVEL at 'multiple', on an MPI that is built with thread support."
        )


def abort_at_exit(status: int) -> None:
    """Finalize waits for every rank, so a rank that has failed would hang in it."""
    set_abort_status(status)


class MpiBackend(Backend):
    name = "mpi"
    makes_in_order = True

    def __init__(self, wait: Wait) -> None:
        self._parent = duplicate_world(wait)
        self.rank = self._parent.rank
        self.size = self._parent.size

    def make(self, blueprint: Blueprint, seconds: float) -> Channel:
        everyone = self._parent.Get_group()
        members = everyone.Incl(blueprint.members)
        try:
            comm = self._parent.Create_group(members)
        finally:
            members.Free()
            everyone.Free()
        return MpiChannel(comm, comm.Dup() if blueprint.has_native and comm.size < self.size else MPI.COMM_WORLD)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._parent.Free()
