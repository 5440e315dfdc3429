"""What `init` does: compare the ranks' arguments, open the store, start the backend, create the static groups."""

import contextlib
import multiprocessing
import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch

from .. import _process
from .._call_site import warn_user
from .._errors import GET_MPI4PY, BackendUnavailableError, Error, PeerFailedError, log, summarize
from .._membership import records
from .._membership.agreement import disagreement
from .._membership.elastic_protocol import Member
from .._membership.hosts import TimedBootstrap, Topology, digest, discover
from .._membership.launcher import Launch, detect, is_supervised, is_torchrun_worker
from .._membership.store import StoreClient
from .._process import is_installed
from .._signals import reraise_if_from_handler
from .._transport import devices
from .._transport.backend import Backend, Bootstrap, SingleBackend
from .._transport.interface import CPU
from .._waiting import Wait
from ..torch import bootstrap as torch_bootstrap
from ..torch import store
from ..torch.backend import TorchBackend, has_default_group, steer_gloo
from . import backend_choice
from .job import Job
from .settings import Settings

Connect: TypeAlias = Callable[[], store.Client]

_SECONDS_FOR_PEERS_TO_START = 5.0
_EXAMPLE = "init(rank=..., world_size=..., address='host:port')"


def alone(settings: Settings) -> Job:
    settings.check_against(1)
    memory = store.in_memory()
    topology = Topology(local_rank=0, local_ranks=(0,), cross_ranks=(0,))
    return Job(SingleBackend(), StoreClient(lambda: memory, "program"), settings, topology, secrets.token_hex(4))


def launch_of(settings: Settings) -> Launch:
    if settings.manual is None:
        return detect()
    given = Launch("init", settings.manual.rank, settings.manual.world_size, settings.manual.local_rank)
    if settings.started_by == "torch":  # the launcher's variables, if torch has read them, tell the local rank
        with contextlib.suppress(BackendUnavailableError):
            found = detect()
            return found if (found.rank, found.size) == (given.rank, given.size) else given
    return given


def join(name: str | None, launch: Launch, settings: Settings) -> Job:
    bootstrap = TimedBootstrap(settings.timeout, is_cancelled=settings.manual.is_cancelled if settings.manual else None)
    outside = _outside_store(launch, settings)
    if settings.manual:
        backend_choice.check_running_world(launch)
    try:
        name = name or backend_choice.choose(launch, bootstrap.wait)
        backend_choice.check_fit(name, launch)
        if outside and is_supervised(launch):
            outside().set(records.STARTING, "1")
        job = _join(name, launch, settings, outside, bootstrap)
    except Error:
        raise
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        reraise_if_from_handler(error)
        if bootstrap.rounds is None and name != "torch":
            raise backend_choice.unloadable(name or "mpi", error) from error
        raise PeerFailedError(f"init failed: {summarize(error)}. See the other ranks' output.") from error
    if settings.manual and settings.manual.is_cancelled:  # its caller can give up the first call, which connects
        return job
    try:
        static = dict.fromkeys([job.world, *(settings.groups or ())])
        for members in static:
            job.require_declared(members)  # a borrowed static Horovod may lack it
        for members in static:
            # torch's groups connect when a call needs it, so that a job that uses only NCCL has no Gloo.
            if job.rank in members and len(members) > 1 and settings.started_by != "torch":
                job.ensure_group(members, "init")
        if job.size > 1:  # end together, or a rank that is killed just after its own `init` could make a peer's fail
            job.store.barrier("started", job.size, _SECONDS_FOR_PEERS_TO_START)
        if outside and is_supervised(launch):
            outside().delete_key(records.STARTING)
    except BaseException as error:
        job.close(error)
        raise
    log.debug("rank %d of %d has joined the job, on %s", job.rank, job.size, job.backend.name)
    return job


def take_over_from_horovod(job: Job) -> None:
    """For `init` after `hvd.init`: do what that has left out."""
    job.communicators.leaves_together = True
    if not has_default_group():
        _select_device(job.topology.local_rank)
        if isinstance(job.backend, TorchBackend):
            job.backend.start_world(job.settings.name(job.world))


def _outside_store(launch: Launch, settings: Settings) -> Connect | None:
    """A store that does not die with rank 0: the supervisor's, or the one given to `init`."""
    if is_supervised(launch):
        host, port, _ = torch_bootstrap.supervisors_address()
        return partial(store.connect, host, port, settings.timeout)
    if settings.manual and settings.started_by != "torch" and isinstance(settings.manual.address, store.TorchStore):
        return partial(store.connect_like, settings.manual.address)
    return None


def _join(name: str, launch: Launch, settings: Settings, outside: Connect | None, bootstrap: TimedBootstrap) -> Job:
    borrowed = backend_choice.is_running(name)
    # The other APIs leave torch.distributed and CUDA to the program.
    sets_up_torch = settings.started_by == "rankgroup" and not borrowed
    if name == "single":
        if sets_up_torch:
            _select_device(0)
        job = alone(settings)
        job.allow_watching({})
        return job
    bootstrap.rounds = _open_bootstrap(name, launch, settings, bootstrap.wait)
    rank, size = bootstrap.rounds.rank, bootstrap.rounds.size
    try:
        if not (borrowed and (name == "torch" or size > 1)) and settings.started_by != "torch":
            backend_choice.check_size(name, launch, size)
        # The local rank of a job of one is not that of the job that the program has made of several.
        is_its_own = launch.size > 1 or not launch.tells_size or Member.own()  # an elastic job's rank keeps its GPU
        stated = launch if is_its_own else replace(launch, local_rank=None)
        # Compare digests first: the arguments may list every rank, so gathering them costs the square of the size.
        arguments = settings.shared(size)
        given = _given_host(launch, settings, size)
        shortage = _reserve_descriptors(name, rank, size)
        hosts = discover(bootstrap, stated, given, shortage, extra=[digest(arguments), outside is not None])
        digests, have_outside = zip(*hosts.extras, strict=True)
        differing = bootstrap.all_gather(arguments) if len(set(digests)) > 1 else [arguments]
        bootstrap.close()
        for argument in arguments:
            if error := disagreement(argument, {peer: each[argument] for peer, each in enumerate(differing)}):
                raise error
        settings.check_against(size)

        address = hosts.address
        if address.outward:
            steer_gloo(address.outward)
        if sets_up_torch:
            _select_device(hosts.topology.local_rank)
        server = None
        if outside and all(have_outside):
            prefix = f"rankgroup-{hosts.job_id}"  # the store may serve several jobs in turn
            client = StoreClient(lambda: store.under(prefix, outside()), "outside")
            if rank == 0 and is_supervised(launch):
                outside().append(records.JOBS, f" {prefix}")
            if address.listener:
                address.listener.close()  # it has only served to find the routes between the hosts
        else:  # a new store, since the launcher's may hold keys from before a restart
            server = store.serve(address.listener) if address.listener else None
            client = StoreClient(partial(store.connect, address.host, address.port, settings.timeout), "rank 0")

        on_torch = TorchBackend(rank, size, client, settings.timeout, is_on_one_host=address.outward is None)
        backend: Backend = on_torch
        if name == "mpi":
            from ..mpi.backend import MpiBackend

            backend = MpiBackend(bootstrap.wait)
        elif name == "horovod":
            from ..horovod.backend import HorovodBackend

            backend = HorovodBackend(launch, settings.groups, on_torch, borrowed=borrowed)
        elif sets_up_torch:
            on_torch.start_world(settings.name(range(size)))
    except BaseException:
        if name == "horovod" and not borrowed:
            from ..horovod import engine

            engine.stop()
        raise
    job = Job(backend, client, settings, hosts.topology, hosts.job_id)
    job.hosted_store, job.is_on_one_host = server, address.outward is None
    if not is_supervised(launch):  # a supervisor knows more, such as the signal
        job.communicators.status.visible_pids = hosts.visible_pids
    job.allow_watching(hosts.visible_pids)
    return job


def _open_bootstrap(name: str, launch: Launch, settings: Settings, wait: Wait) -> Bootstrap:
    if name == "horovod":
        from ..horovod import engine

        if not engine.is_running():
            engine.start(launch, None)
        from ..horovod.backend import HorovodBootstrap  # only now: `start` refuses a Horovod that lacks torch

        return HorovodBootstrap()
    if name == "torch" and backend_choice.is_running(name):
        return torch_bootstrap.from_running_world()
    if settings.manual:
        return torch_bootstrap.from_address(settings.manual.address, launch, settings.timeout, wait)
    if name == "torch":
        return open_torch_bootstrap(launch, settings.timeout, wait)
    return _open_mpi_bootstrap(wait)


def open_torch_bootstrap(launch: Launch, timeout: float, wait: Wait) -> Bootstrap:
    if backend_choice.torch_bootstraps_through_mpi(launch):
        return _open_mpi_bootstrap(wait)
    return torch_bootstrap.from_environment(launch, timeout, wait)


def _open_mpi_bootstrap(wait: Wait) -> Bootstrap:
    from ..mpi.backend import MpiBootstrap, ensure_started

    ensure_started()
    return MpiBootstrap(wait)


def _reserve_descriptors(name: str, rank: int, size: int) -> str:
    to_the_store = 3 * size if rank == 0 else 0  # each rank's connections
    for_gloo = 2 * size if name == "torch" else 0  # the program's world, and our own
    return _process.reserve_descriptors(32 + to_the_store + for_gloo, f"a job of {size} ranks")


def _given_host(launch: Launch, settings: Settings, size: int) -> str | None:
    """What the user or the launcher calls rank 0's host, if the job that they started is this one."""
    if settings.manual and settings.started_by == "rankgroup":
        return getattr(settings.manual.address, "host", None)
    variable = "HOROVOD_HOSTNAME" if launch.launcher == "horovodrun" else "MASTER_ADDR"
    return os.environ.get(variable) if (launch.rank, launch.size) == (0, size) else None


def _select_device(local_rank: int) -> None:
    if (device := devices.by_local_rank(local_rank)) != CPU:
        torch.accelerator.set_device_index(device)


def warn_of_running_alone(launch: Launch) -> None:
    """For an `init` that has found no peers, in a process that was probably meant to be a rank of a larger job."""
    if not launch.tells_size and not is_installed("mpi4py"):
        warn_user(
            f"init: this process runs as a job of one, because its launcher does not say how many it has started. "
            f"Set WORLD_SIZE and MASTER_ADDR, or run: {GET_MPI4PY}"
        )
    elif not is_torchrun_worker() and multiprocessing.parent_process() is not None:
        warn_user(
            "init: this multiprocessing child has found no job to join, so it runs as a job of one. "
            f"To form one job with its siblings, call {_EXAMPLE}. To run alone without this warning, pass "
            "backend='single'."
        )


def warn_of_later_world(size: int) -> None:
    warn_user(
        f"torch.distributed now has {size} ranks, but rankgroup still runs as a job of one, because its init came "
        f"first and found no job. Call rankgroup.init() after init_process_group, or call {_EXAMPLE}."
    )
