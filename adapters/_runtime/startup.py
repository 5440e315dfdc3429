"""What `init` does: compare the ranks' arguments, open the store, start the backend, create the static groups."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .._concurrency.waiting import Deadline, Ready
from .._control.status_store import BorrowedStatusStore, OwnedStatusStore
from .._environment import network
from .._environment.launcher import Launch, detect
from .._environment.signals import reraise_if_from_handler
from .._errors.classes import BackendUnavailableError, Error, PeerFailedError, PeerTimeoutError
from .._errors.wording import name_ranks, summarize
from .._transport import devices
from .._transport.backend import Backend, Bootstrap
from .._transport.interface import CPU
from .._transport.single import SingleBackend
from ..torch import bootstrap as torch_bootstrap
from ..torch import store
from ..torch.backend import TorchBackend, steer_gloo
from . import backend_choice
from .job import Job
from .settings import Settings, check_agreement


def alone(settings: Settings) -> Job:
    settings.check_against(1)
    memory = store.in_memory()
    return Job(SingleBackend(), lambda: memory, BorrowedStatusStore, settings, 0, secrets.token_hex(4))


def join(name: str | None, settings: Settings) -> Job:
    launch = detect()
    deadline = _StartupDeadline(settings.timeout)
    try:
        name = name or backend_choice.choose(launch, deadline.wait)
        backend_choice.check_fit(name, launch)
        job = _join(name, launch, settings, deadline)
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
    except BaseException as error:
        job.close(error)
        raise
    return job


class _StartupDeadline:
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


def _join(name: str, launch: Launch, settings: Settings, deadline: _StartupDeadline) -> Job:
    borrowed = backend_choice.is_running(name)
    if name == "single":
        _select_device(0)
        return alone(settings)
    bootstrap = deadline.bootstrap = _open_bootstrap(name, launch, settings, deadline)

    def all_gather(mine: Any) -> list[Any]:
        return [json.loads(text) for text in bootstrap.all_gather(json.dumps(mine).encode(), deadline.wait)]

    try:
        if bootstrap.size != launch.size and not (borrowed and (name == "torch" or bootstrap.size > 1)):
            raise BackendUnavailableError(
                f"init: {launch.launcher} started {launch.size} processes, but the {name} backend finds "
                f"{bootstrap.size}. Use the launcher of the MPI that mpi4py and Horovod were built with."
            )
        # Compare digests first: the arguments may list every rank, so gathering them costs the square of the size.
        arguments = settings.shared(bootstrap.size)
        hosts, digests = zip(*all_gather([_digest(network.host_identity()), _digest(arguments)]), strict=True)
        differing = all_gather(arguments) if len(set(digests)) > 1 else [arguments]
        # Open a new store. The launcher's may hold keys from before a restart.
        one_host = len(set(hosts)) == 1
        server = store.serve(loopback=one_host) if bootstrap.rank == 0 else None
        names = network.own_addresses(launch, bootstrap.size) if server and not one_host else []
        names, port, identity = all_gather([names, server.port, secrets.token_hex(4)] if server else None)[0]
        is_beside_store = hosts[bootstrap.rank] == hosts[0]
        route = None if is_beside_store else network.find_route(names, port)
        routes = [] if one_host else all_gather(route)
        bootstrap.close(deadline.wait)
        check_agreement(differing)
        settings.check_against(bootstrap.size)
        if routes:
            _check_routes(routes, hosts, names, port)
            steer_gloo(route[1] if route else next(filter(None, routes))[0])

        local_rank = hosts[: bootstrap.rank].count(hosts[bootstrap.rank])
        if launch.local_rank is not None and launch.size > 1:
            local_rank = launch.local_rank
        if not borrowed:
            _select_device(local_rank)
        connect = partial(store.connect, route[0] if route else store.LOOPBACK, port, settings.timeout)
        on_torch = TorchBackend(bootstrap.rank, bootstrap.size, connect, settings.timeout)
        backend: Backend = on_torch
        if name == "torch":
            if not borrowed:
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
    job = Job(backend, connect, OwnedStatusStore, settings, local_rank, identity)
    job.hosted_store = server
    return job


def _open_bootstrap(name: str, launch: Launch, settings: Settings, deadline: _StartupDeadline) -> Bootstrap:
    if name == "horovod":
        from ..horovod import bootstrap, engine

        if not engine.is_running():
            engine.start(launch, None)
        return bootstrap.HorovodBootstrap()
    if name == "torch" and backend_choice.is_running(name):
        return torch_bootstrap.from_running_world()
    if name == "torch" and not backend_choice.torch_bootstraps_through_mpi(launch):
        return torch_bootstrap.from_environment(launch, settings.timeout, deadline.wait)
    from ..mpi.backend import ensure_started
    from ..mpi.bootstrap import MpiBootstrap

    ensure_started()
    return MpiBootstrap(deadline.wait)


def _check_routes(routes: Sequence[Any], hosts: Sequence[str], names: Sequence[str], port: int) -> None:
    if cut_off := [rank for rank, route in enumerate(routes) if route is None and hosts[rank] != hosts[0]]:
        raise PeerFailedError(
            f"init: {name_ranks(cut_off)} cannot reach rank 0 on port {port} at {', '.join(names)}. "
            "Let the job's hosts connect to each other on any port.",
            ranks=cut_off,
        )


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _select_device(local_rank: int) -> None:
    if (device := devices.by_local_rank(local_rank)) != CPU:
        torch.accelerator.set_device_index(device)
