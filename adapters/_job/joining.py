"""What `init` does: meet, agree, open the store, start the backend, make the lasting groups."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .._base import devices, network
from .._base.backend import CPU, Backend, Bootstrap
from .._base.errors import (
    BackendUnavailableError,
    Error,
    PeerFailedError,
    PeerTimeoutError,
    name_ranks,
    summarize,
)
from .._base.launcher import Launch, detect
from .._base.single import SingleBackend
from .._base.waiting import Deadline, Ready
from ..torch import bootstrap as torch_bootstrap
from ..torch import store
from ..torch.backend import TorchBackend, steer_gloo
from . import choice
from .job import Job
from .settings import Settings, check_agreement


def alone(settings: Settings) -> Job:
    settings.check_against(1)
    memory = store.in_memory()
    return Job(SingleBackend(), lambda: memory, settings, 0, secrets.token_hex(4), joined=False)


def join(name: str | None, settings: Settings) -> Job:
    launch = detect()
    patience = _Patience(settings.timeout)
    try:
        name = name or choice.choose(launch, patience.wait)
        choice.check_fit(name, launch)
        job = _join(name, launch, settings, patience)
    except Error:
        raise
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        if patience.bootstrap is None and name != "torch":
            raise choice.unloadable(name or "mpi", error) from error
        raise PeerFailedError(f"init failed: {summarize(error)}. See the other ranks' output.") from error
    try:
        lasting = dict.fromkeys([job.world, *(settings.groups or ())])
        for members in lasting:
            job.require_declared(members)  # a borrowed static Horovod may lack it
        for members in lasting:
            if job.rank in members and len(members) > 1:
                job.make(members, "init")
    except BaseException as error:
        job.close(error)
        raise
    return job


class _Patience:
    """The one deadline of the ranks' first contact."""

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


def _join(name: str, launch: Launch, settings: Settings, patience: _Patience) -> Job:
    borrowed = choice.is_running(name)
    if name == "single":
        _select_device(0)
        return alone(settings)
    bootstrap = patience.bootstrap = _first_contact(name, launch, settings, patience)

    def share(mine: Any) -> list[Any]:
        return [json.loads(text) for text in bootstrap.share(json.dumps(mine).encode(), patience.wait)]

    try:
        if bootstrap.size != launch.size and not (borrowed and (name == "torch" or bootstrap.size > 1)):
            raise BackendUnavailableError(
                f"init: {launch.launcher} started {launch.size} processes, but the {name} backend finds "
                f"{bootstrap.size}. Use the launcher of the MPI that mpi4py and Horovod were built with."
            )
        # Digests, since everyone gets everyone's, and the arguments may themselves list every rank.
        arguments = settings.shared(bootstrap.size)
        hosts, digests = zip(*share([_digest(network.host_identity()), _digest(arguments)]), strict=True)
        differing = share(arguments) if len(set(digests)) > 1 else [arguments]
        # A store of our own has no past, whichever backend and launcher this is, and however often they restart.
        one_host = len(set(hosts)) == 1
        server = store.serve(loopback=one_host) if bootstrap.rank == 0 else None
        names = network.own_addresses(launch, bootstrap.size) if server and not one_host else []
        names, port, identity = share([names, server.port, secrets.token_hex(4)] if server else None)[0]
        is_beside_store = hosts[bootstrap.rank] == hosts[0]
        route = None if is_beside_store else network.find_route(names, port)
        routes = [] if one_host else share(route)
        bootstrap.close(patience.wait)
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

            backend = MpiBackend(patience.wait)
        else:
            from ..horovod.backend import HorovodBackend

            backend = HorovodBackend(launch, settings.groups, on_torch, borrowed=borrowed)
    except BaseException:
        if name == "horovod" and not borrowed:
            from ..horovod import engine

            engine.stop()
        raise
    job = Job(backend, connect, settings, local_rank, identity, joined=True)
    job.hosted_store = server
    return job


def _first_contact(name: str, launch: Launch, settings: Settings, patience: _Patience) -> Bootstrap:
    if name == "horovod":
        from ..horovod import bootstrap, engine

        if not engine.is_running():
            engine.start(launch, None)
        return bootstrap.HorovodBootstrap()
    if name == "torch" and choice.is_running(name):
        return torch_bootstrap.from_running_world()
    if name == "torch" and not choice.torch_meets_through_mpi(launch):
        return torch_bootstrap.from_environment(launch, settings.timeout, patience.wait)
    from ..mpi.backend import ensure_started
    from ..mpi.bootstrap import MpiBootstrap

    ensure_started()
    return MpiBootstrap(patience.wait)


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
