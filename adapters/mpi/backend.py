"""Creating communicators. MPI cannot be started twice, so we leave it to mpi4py to stop it at exit."""

from __future__ import annotations

from mpi4py import MPI
from mpi4py.run import set_abort_status

from .._errors import BackendUnavailableError
from .._transport.backend import Backend, Connection, GroupSpec, NativeGroup
from .._waiting import Wait
from .bootstrap import duplicate_world
from .native_group import MpiNativeGroup
from .transport import MpiTransport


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
    staging_reason = 'the backend is "mpi". To use NCCL under the same launcher, pass backend="torch" to init.'
    creates_in_order = True

    def __init__(self, wait: Wait) -> None:
        self._parent = duplicate_world(wait)
        self.rank = self._parent.rank
        self.size = self._parent.size

    def create_group(self, spec: GroupSpec, seconds: float) -> Connection:
        everyone = self._parent.Get_group()
        members = everyone.Incl(spec.members)
        try:
            comm = self._parent.Create_group(members)
        finally:
            members.Free()
            everyone.Free()
        needs_own = spec.has_native and comm.size < self.size
        native = MpiNativeGroup(comm.Dup()) if needs_own else NativeGroup(MPI.COMM_WORLD)
        return Connection(spec, MpiTransport(comm), native)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._parent.Free()
