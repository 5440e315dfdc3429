"""The process's job: the one that `init` joined, or else one on the program's own torch.distributed world."""

import atexit
import contextlib
import os
import sys
import traceback
import weakref
from dataclasses import replace
from types import TracebackType

from .. import _exit_status
from .._errors import AlreadyInitializedError, Error, NotInitializedError
from .._locks import RLock
from .._membership.hosts import Topology
from .._membership.launcher import detect
from .._membership.store import StoreClient
from ..torch.backend import TorchBackend, has_default_group, running_world, world_identity
from ..torch.store import connect_to_running_world
from . import startup
from .job import Job
from .settings import Api, ManualLaunch, Settings


class _Process:
    def __init__(self) -> None:
        self.lock = RLock()
        self.joined: Job | None = None
        self.found_no_peers = False  # `init` chose to run alone, and has not yet warned of a larger world
        self.users: set[Api] = set()  # of `joined`, which lasts until the last of them has stopped
        self.departed: list[Job] = []  # left, but not closed until the next start or the exit
        self.alone: Job | None = None  # for calls without `init` in a process that no launcher started
        # Closes the job on torch's world when that world is destroyed. Our groups would otherwise keep its store alive.
        self.finalizer: weakref.finalize[[Job], object] | None = None
        self.owner: int | None = None  # the process that has called `init`

    def unclosed(self) -> list[Job]:
        """The latest first."""
        return [job for job in (self.joined, *reversed(self.departed)) if job]

    def latest(self) -> Job | None:
        return next(iter(self.unclosed()), None)

    def job_on(self, world: object) -> Job | None:
        """The job that was set up, without `init`, on this torch world."""
        watched = self.finalizer.peek() if self.finalizer else None
        return watched[2][0] if watched and watched[0] is world else None


_process = _Process()


def joined() -> Job | None:
    return _process.joined


def established() -> Job | None:
    """The job, if `init` has been called or the program has initialised torch.distributed."""
    return _process.joined or _job_on_torch_world()


def job() -> Job:
    if found := _process.joined or _job_on_torch_world():
        if _process.found_no_peers:
            _warn_if_world_has_started()
        if found.status_server is None and not found.is_forked:  # not before a call, since a fork also sets this job up
            found.allow_watching({})
        return found
    launch = detect()
    if launch.launcher != "python":
        raise NotInitializedError(
            f"{launch.launcher} started this process, but it has not joined the job. "
            "Call rankgroup.init() on every rank first."
        )
    with _process.lock:
        if _process.alone is None or _process.alone.is_forked:
            _process.alone = startup.alone(Settings())
            atexit.register(_close_at_exit, _process.alone)
        return _process.alone


def start(backend: str | None, settings: Settings, *, explicit: bool) -> None:
    """Join the job, unless this process has. `explicit` means that the backend is an argument of `init`."""
    api = settings.started_by
    has_arguments = api == "rankgroup" and (explicit or settings != Settings())
    settings = settings.overridden()
    with _process.lock:
        if settings.manual:
            _forget_parents_job()
        if running := _process.joined:
            if has_arguments:
                _init_again(running, backend if explicit else None, settings)
            if api == "rankgroup" and running.settings.started_by == "horovod" and api not in _process.users:
                startup.take_over_from_horovod(running)
            # A job that torch's default group uses ends with that group, even after a later `init`.
            if api != "rankgroup" or "torch" not in _process.users:
                _process.users.add(api)
            if _process.found_no_peers:
                _warn_if_world_has_started()
            return
        _close_departed(may_wait=True)
        if _process.alone:
            _process.alone.process_groups.clear()
        if _process.owner is None:
            _install_hooks()
        if _process.owner != os.getpid():
            _exit_status.watch_multiprocessing(_at_exit)
        _process.owner = os.getpid()
        launch = startup.launch_of(settings)
        has_world = running_world() is not None
        try:
            _process.joined = startup.join(backend, launch, settings)
            _process.users = {api}
        finally:
            # Handlers run last to first, and this one must come before those that Horovod has just added.
            atexit.unregister(_at_exit)
            if api != "torch":
                atexit.register(_at_exit)
        if _process.joined.size == 1 and not (backend == "single" or has_world or settings.manual):
            _process.found_no_peers = _process.joined.backend.name != "torch"  # which would own the world itself
            startup.warn_of_running_alone(launch)


def _init_again(running: Job, backend: str | None, settings: Settings) -> None:
    allowed = running.settings
    remedy = "Call shutdown() before an init with other arguments."
    if allowed.started_by != "rankgroup":  # this is the program's own first `init`. It may set what needs no agreement
        settings = replace(settings, manual=allowed.manual, started_by=allowed.started_by)
        checks = settings.checks or allowed.checks
        allowed = replace(allowed, timeout=settings.timeout, allow_pickle=settings.allow_pickle, checks=checks)
        starter = {"torch": "init_process_group", "horovod": "hvd.init"}.get(allowed.started_by, "elastic")
        remedy = f"{starter} has started it, so init can set only timeout, allow_pickle and checks='strict'."
    if settings != allowed or backend not in (None, running.backend.name):
        raise AlreadyInitializedError(
            f"init: rankgroup is already running on {running.backend.name} with {running.settings}. {remedy}"
        )
    running.settings = settings


def may_serve_torch(size: int) -> bool:
    """Whether a torch world of that size can be this process's job. A Horovod script may start one for fewer ranks."""
    return _process.joined is None or _process.joined.is_forked or _process.joined.size == size


def start_for_torch(launch: ManualLaunch, timeout: float) -> Job:
    """The job for a default group of the "rankgroup" backend: the running one, or else a new one."""
    with _process.lock:
        if has_default_group():
            raise AlreadyInitializedError(
                "a group of the rankgroup backend must consist of ranks of the default group. "
                "Give a group that joins another job the backend gloo or nccl."
            )
        _forget_parents_job()
        if (running := _process.joined) and (running.rank, running.size) != (launch.rank, launch.world_size):
            raise AlreadyInitializedError(
                f"init_process_group: got rank {launch.rank} of {launch.world_size}, but rankgroup has already made "
                f"this process rank {running.rank} of {running.size}. Number both alike, or call it before init."
            )
        start("torch", Settings(timeout=timeout, manual=launch, started_by="torch"), explicit=True)
        return job()


def is_last_user(api: Api) -> bool:
    return _process.users == {api}


def release(api: Api, propagating: BaseException | None) -> None:
    """torch's default group has been destroyed, or Horovod shut down. Neither waits for a peer, so this does not."""
    with _process.lock:
        _process.users.discard(api)
        running = _process.joined
        if running and not (_process.users or running.is_forked):
            is_interrupted = running.communicators.is_in_a_call()
            _depart(running, None if is_interrupted else propagating)
            if not (is_interrupted or propagating):
                running.communicators.close_connections()
                _close_departed(may_wait=False)


def shutdown(propagating: BaseException | None) -> None:
    """While an exception is propagating or a call is running, it only tells the peers."""
    with _process.lock:
        running = _process.joined
        if running is None or running.is_forked:
            if propagating is None:
                _close_departed(may_wait=True)
        elif running.settings.started_by == "torch" and "torch" in _process.users:
            pass  # the job is not the program's to shut down
        elif (is_interrupted := running.communicators.is_in_a_call()) or propagating is not None:
            _depart(running, None if is_interrupted else propagating)
        else:
            _close(running, None)


def stop(failure: BaseException | None) -> None:
    """Close every job, as at exit."""
    with _process.lock:
        for job in _process.unclosed():
            _close(job, failure)


def _depart(running: Job, handling: BaseException | None) -> None:
    _process.departed.append(running)
    _process.joined, _process.found_no_peers = None, False
    running.communicators.depart(handling)


def _close_departed(*, may_wait: bool) -> None:
    """Close what can be closed without waiting. With `may_wait`, also the jobs whose ranks must leave together."""
    for job in [job for job in _process.departed if not job.is_forked]:
        communicators = job.communicators
        if communicators.leaves_together:
            can_close = may_wait
        else:
            communicators.close_connections(seconds=0)
            can_close = communicators.is_disconnected and not communicators.status.hosts_store_in_use()
        if can_close:
            _close(job, None)


def _close(job: Job, failure: BaseException | None) -> None:
    try:
        job.close(failure)
    finally:
        if job is _process.joined:
            _process.joined, _process.found_no_peers = None, False
        else:
            _process.departed.remove(job)


def _warn_if_world_has_started() -> None:
    if _process.joined and (world := running_world()) is not None and world.size() > 1:
        _process.found_no_peers = False
        startup.warn_of_later_world(world.size())


def _forget_parents_job() -> None:
    """A forked child may start a job of its own, unless it has inherited a backend that it cannot stop."""
    _process.departed = [job for job in _process.departed if not (job.is_forked and job.communicators.is_disconnected)]
    inherited = _process.latest() or _job_on_torch_world()
    if inherited is None or not inherited.is_forked:
        return
    if inherited.backend.name != "single":
        raise AlreadyInitializedError(
            f"init: this process was forked from a rank that runs on {inherited.backend.name}, so it cannot start "
            "another job. Use the 'spawn' start method."
        )
    _process.joined, _process.departed, _process.found_no_peers = None, [], False


def _job_on_torch_world() -> Job | None:
    if _process.finalizer is None and running_world() is None:
        return None  # without the lock, which a thread that closes a job holds while it waits for our workers
    with _process.lock:
        is_ours = any(isinstance(job.backend, TorchBackend) and job.backend.owns_world for job in _process.departed)
        world = None if is_ours else running_world()
        if borrowing := _process.job_on(world):
            return borrowing
        if _process.finalizer is not None:
            _process.finalizer()  # the world is destroyed, but the program still refers to it
        if world is None:
            return None
        settings = Settings().overridden()
        client = StoreClient(connect_to_running_world, "program")
        backend = TorchBackend(world.rank(), world.size(), client, settings.timeout, is_on_one_host=False)
        topology = Topology.inferred(detect(), backend.rank, backend.size)
        borrowing = Job(backend, client, settings, topology, world_identity())
        _process.finalizer = weakref.finalize(world, _close_at_exit, borrowing)
        return borrowing


def _close_at_exit(unjoined: Job) -> None:
    """Close a job that `init` did not start. A helper thread still inside torch at exit would abort the process."""
    unjoined.close(_exit_status.failure())


def _install_hooks() -> None:
    """Report a failure at once. Exit handlers run only after the program's threads end, too late for the peers."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        running = _process.latest()
        if running and running.size > 1 and previous is sys.__excepthook__ and sys.excepthook is hook:
            # In one write, or the tracebacks of ranks that fail together are shuffled letter by letter.
            lines = "".join(traceback.format_exception(kind, error, trace)).splitlines(keepends=True)
            sys.stderr.write("".join(f"[rank{running.rank}]: {line}" for line in lines))
        else:
            previous(kind, error, trace)
        if running and not running.is_forked and _exit_status.failure() is error:
            running.communicators.fail(error)

    sys.excepthook = hook
    _exit_status.watch_exits()


def _at_exit() -> None:
    failure = _exit_status.failure()
    running = _process.latest()
    status = _exit_status.status(failure)
    if _process.owner != os.getpid():
        if running is None or running.backend.name != "single":
            _exit_status.at_once(status)  # the backends' own clean-up would hang or crash without their threads
        return
    if isinstance(failure, _exit_status.FailedExit) and running and running.size > 1:
        sys.stderr.write(f"rankgroup: rank {running.rank} called sys.exit({status}) at {failure.site}\n")
    abort_mpi_after(failure)
    stop(failure)


def abort_mpi_after(failure: BaseException | None) -> None:
    if failure is not None and sys.modules.get("mpi4py.MPI"):
        from ..mpi.backend import abort_at_exit

        abort_at_exit(_exit_status.status(failure))


def _at_exit_for_torch() -> None:
    """Registered on import, so that the program's own exit handlers can still call `dist.*`."""
    if any(job.settings.started_by == "torch" for job in _process.unclosed()):
        _at_exit()


def _before_fork() -> None:
    """A child must find its parent's job, or it would take the parent's torch world for its own."""
    with contextlib.suppress(Error):
        established()


def _after_fork() -> None:
    _process.lock = RLock()
    for inherited in (*_process.unclosed(), _process.job_on(running_world())):
        if inherited:
            inherited.outlive_interpreter()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
atexit.register(_at_exit_for_torch)
