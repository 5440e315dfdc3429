"""What `init` does: compare the ranks' arguments, open the store, start the backend, create the static groups."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
from functools import partial
from typing import Any

import torch

from .. import _network, _process
from .._errors import BackendUnavailableError, Error, PeerFailedError, PeerTimeoutError, log, name_ranks, summarize
from .._membership import store_address
from .._membership.launcher import Launch, detect
from .._membership.status_store import BorrowedStatusStore, OutsideStatusStore, OwnedStatusStore
from .._membership.store import StoreConnector
from .._membership.topology import Topology
from .._signals import reraise_if_from_handler
from .._transport import devices
from .._transport.backend import Backend, Bootstrap
from .._transport.interface import CPU
from .._transport.single import SingleBackend
from .._waiting import Deadline, Ready, Wait
from ..torch import bootstrap as torch_bootstrap
from ..torch import store
from ..torch.backend import TorchBackend, steer_gloo
from ..torch.native_group import has_default_group
from . import backend_choice
from .job import Job
from .outside_store import OutsideStore
from .settings import Settings, check_agreement


def alone(settings: Settings) -> Job:
    settings.check_against(1)
    memory, topology = store.in_memory(), Topology.of_one_host(0, 1)
    connector = StoreConnector(lambda: memory)
    return Job(SingleBackend(), connector, BorrowedStatusStore, settings, topology, secrets.token_hex(4))


def launch_of(settings: Settings) -> Launch:
    if settings.manual is None:
        return detect()
    given = Launch("init", settings.manual.rank, settings.manual.world_size)
    if settings.started_by == "torch":  # the launcher's variables, if torch has read them, tell the local rank
        with contextlib.suppress(BackendUnavailableError):
            found = detect()
            return found if (found.rank, found.size) == (given.rank, given.size) else given
    return given


def join(name: str | None, launch: Launch, settings: Settings) -> Job:
    deadline, outside = StartupDeadline(settings.timeout), OutsideStore.find(launch, settings)
    if settings.manual:
        backend_choice.check_running_world(launch)
    try:
        name = name or backend_choice.choose(launch, deadline.wait)
        backend_choice.check_fit(name, launch)
        if outside:
            outside.announce_starting()
        job = _join(name, launch, settings, outside, deadline)
    except Error:
        raise
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        reraise_if_from_handler(error)
        if deadline.bootstrap is None and name != "torch":
            raise backend_choice.unloadable(name or "mpi", error) from error
        raise PeerFailedError(f"init failed: {summarize(error)}. See the other ranks' output.") from error
    try:
        static = dict.fromkeys([job.world, *(settings.groups or ())])
        for members in static:
            job.require_declared(members)  # a borrowed static Horovod may lack it
        for members in static:
            if job.rank in members and len(members) > 1:
                job.ensure_group(members, "init")
        if job.size > 1:
            job.communicators.status.await_start()
        if outside:
            outside.announce_started()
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


class StartupDeadline:
    """One deadline for all the waits of `init` that come before there is a communicator."""

    def __init__(self, seconds: float) -> None:
        self._deadline = Deadline(seconds)
        self.bootstrap: Bootstrap | None = None

    def wait(self, ready: Ready) -> None:
        while not ready(min(self._deadline.remaining, 0.5)):
            if self._deadline.expired:
                missing = self.bootstrap.absent() if self.bootstrap else ()
                raise PeerTimeoutError(
                    f"init timed out after {self._deadline.seconds:g} s, waiting for "
                    f"{name_ranks(missing) if missing else 'the other ranks'}. "
                    "Have every rank call init, or raise the timeout.",
                    missing=missing,
                )


def _join(
    name: str, launch: Launch, settings: Settings, outside: OutsideStore | None, deadline: StartupDeadline
) -> Job:
    borrowed = backend_choice.is_running(name)
    is_for_init = settings.started_by == "rankgroup"  # the other APIs leave torch.distributed and CUDA to the program
    if name == "single":
        if is_for_init:
            _select_device(0)
        return alone(settings)
    bootstrap = deadline.bootstrap = _open_bootstrap(name, launch, settings, deadline)

    def all_gather(mine: Any) -> list[Any]:
        return [json.loads(text) for text in bootstrap.all_gather(json.dumps(mine).encode(), deadline.wait)]

    try:
        if not (borrowed and (name == "torch" or bootstrap.size > 1)) and settings.started_by != "torch":
            backend_choice.check_size(name, launch, bootstrap.size)
        # Compare digests first: the arguments may list every rank, so gathering them costs the square of the size.
        arguments = settings.shared(bootstrap.size)
        stated_local_rank = launch.local_rank if launch.size > 1 or not launch.tells_size else None
        shortage = _reserve_descriptors(name, bootstrap.rank, bootstrap.size)
        is_other_job = launch.rank != bootstrap.rank or (launch.tells_size and launch.size != bootstrap.size)
        own = [_digest(_network.host_identity()), stated_local_rank, is_other_job, _digest(arguments), shortage]
        namespace = _process.namespace()
        own += [namespace and _digest(namespace), _process.pid, outside is not None, secrets.token_hex(4)]
        hosts, local_ranks, of_other_job, digests, shortages, namespaces, pids, have_outside, identities = zip(
            *all_gather(own), strict=True
        )
        if short := next((f"rank {rank} {text}" for rank, text in enumerate(shortages) if text), None):
            bootstrap.close(deadline.wait)
            raise BackendUnavailableError(f"init: {short}.")
        differing = all_gather(arguments) if len(set(digests)) > 1 else [arguments]
        # Open a new store, since the launcher's may hold keys from before a restart.
        address = store_address.open_port(
            all_gather, bootstrap.rank, hosts, _given_host(launch, settings, bootstrap.size)
        )
        bootstrap.close(deadline.wait)
        check_agreement(differing)
        settings.check_against(bootstrap.size)
        address.require_reachable()
        if address.outward:
            steer_gloo(address.outward)

        topology = Topology.gathered(bootstrap.rank, hosts, local_ranks, of_other_job)
        if is_for_init and not borrowed:
            _select_device(topology.local_rank)
        status_class, server = OwnedStatusStore, None
        if outside and all(have_outside):
            connector, status_class = outside.connector(identities[0], bootstrap.rank), OutsideStatusStore
            if address.listener:
                address.listener.close()  # it has only served to find the routes between the hosts
        else:
            server = store.serve(address.listener) if address.listener else None
            connector = StoreConnector(partial(store.connect, address.host, address.port, settings.timeout))
        on_torch = TorchBackend(
            bootstrap.rank, bootstrap.size, connector, settings.timeout, is_on_one_host=address.outward is None
        )
        backend: Backend = on_torch
        if name == "torch":
            if is_for_init and not borrowed:
                on_torch.start_world(settings.name(range(bootstrap.size)))
        elif name == "mpi":
            from ..mpi.backend import MpiBackend

            backend = MpiBackend(deadline.wait)
        else:
            from ..horovod.backend import HorovodBackend

            backend = HorovodBackend(launch, settings.groups, on_torch, borrowed=borrowed)
    except BaseException:
        if name == "horovod" and not borrowed:
            from ..horovod import engine

            engine.stop()
        raise
    job = Job(backend, connector, status_class, settings, topology, identities[0])
    job.hosted_store = server
    if namespace and not (outside and outside.has_supervisor):  # which knows more, such as the signal
        visible = (rank for rank in job.world if rank != job.rank and namespaces[rank] == namespaces[job.rank])
        job.communicators.status.visible_pids = {rank: pids[rank] for rank in visible}
    return job


def _open_bootstrap(name: str, launch: Launch, settings: Settings, deadline: StartupDeadline) -> Bootstrap:
    if name == "horovod":
        from ..horovod import bootstrap, engine

        if not engine.is_running():
            engine.start(launch, None)
        return bootstrap.HorovodBootstrap()
    if name == "torch" and backend_choice.is_running(name):
        return torch_bootstrap.from_running_world()
    if settings.manual:
        return torch_bootstrap.from_address(settings.manual.address, launch, settings.timeout, deadline.wait)
    if name == "torch":
        return open_torch_bootstrap(launch, settings.timeout, deadline.wait)
    return _open_mpi_bootstrap(deadline.wait)


def open_torch_bootstrap(launch: Launch, timeout: float, wait: Wait) -> Bootstrap:
    if backend_choice.torch_bootstraps_through_mpi(launch):
        return _open_mpi_bootstrap(wait)
    return torch_bootstrap.from_environment(launch, timeout, wait)


def _open_mpi_bootstrap(wait: Wait) -> Bootstrap:
    from ..mpi.backend import ensure_started
    from ..mpi.bootstrap import MpiBootstrap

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


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _select_device(local_rank: int) -> None:
    if (device := devices.by_local_rank(local_rank)) != CPU:
        torch.accelerator.set_device_index(device)
