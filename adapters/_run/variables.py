"""Making a job that another launcher has started, or none, look like one of torchrun's."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from typing import Any

from .._concurrency.waiting import Wait
from .._environment import network
from .._environment.launcher import Launch
from .._errors.classes import PeerFailedError
from .._runtime import backend_choice
from .._runtime.startup import StartupDeadline, open_torch_bootstrap
from .._runtime.topology import Topology
from .._transport.backend import Bootstrap
from ..horovod import launcher as horovodrun
from ..torch import store

_Place = tuple[int, int]
"""A number from 0, and how many there are."""


def agree(launch: Launch, timeout: float) -> dict[str, str]:
    """This rank's variables. Every rank calls it. Their port is free on rank 0's host."""
    deadline = StartupDeadline(timeout)
    bootstrap = deadline.bootstrap = _open_bootstrap(launch, timeout, deadline.wait)
    backend_choice.check_size("torch", launch, bootstrap.size)
    rank, size = bootstrap.rank, bootstrap.size

    def all_gather(mine: Any) -> list[Any]:
        return [json.loads(text) for text in bootstrap.all_gather(json.dumps(mine).encode(), deadline.wait)]

    hosts, stated = zip(*all_gather([network.host_identity(), launch.local_rank]), strict=True)
    topology, nodes = Topology.gathered(rank, hosts, stated, [False] * size), list(dict.fromkeys(hosts))
    # Rank 0 listens only so that the others can find a way to it. `init_process_group` then takes over the port.
    with store.listen(loopback=len(nodes) == 1) if rank == 0 else contextlib.nullcontext() as listener:
        names = network.own_addresses(os.environ.get("MASTER_ADDR")) if listener and len(nodes) > 1 else []
        names, port, run_id = all_gather(listener and [names, listener.getsockname()[1], secrets.token_hex(8)])[0]
        route = (store.LOOPBACK,) if hosts[rank] == hosts[0] else network.find_route(names, port)
        all_gather(None)
    all_gather(None)
    bootstrap.close(deadline.wait)
    if route is None:
        raise PeerFailedError(f"rank {rank} cannot reach rank 0 on port {port} at {', '.join(names)}.", ranks=[0])
    local = (topology.local_rank, len(topology.local("rankgroup run")))
    return _variables((rank, size), local, (nodes.index(hosts[rank]), len(nodes)), (route[0], port), run_id)


def for_one_host(size: int, port: int) -> dict[int, dict[str, str]]:
    """Each rank's variables."""
    address, run_id = (store.LOOPBACK, port), secrets.token_hex(8)
    return {rank: _variables((rank, size), (rank, size), (0, 1), address, run_id) for rank in range(size)}


def _variables(world: _Place, local: _Place, host: _Place, address: tuple[str, int], run_id: str) -> dict[str, str]:
    variables = {
        **dict.fromkeys(["RANK", "ROLE_RANK"], world[0]),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], world[1]),
        **dict.fromkeys(["TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"], 0),
        "LOCAL_RANK": local[0],
        "LOCAL_WORLD_SIZE": local[1],
        "GROUP_RANK": host[0],
        "GROUP_WORLD_SIZE": host[1],
        "ROLE_NAME": "default",
        "MASTER_ADDR": address[0],
        "MASTER_PORT": address[1],
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in variables.items()}


def _open_bootstrap(launch: Launch, timeout: float, wait: Wait) -> Bootstrap:
    if launch.launcher == "horovodrun" and horovodrun.has_server():
        return horovodrun.ServerBootstrap(launch.rank, launch.size)
    return open_torch_bootstrap(launch, timeout, wait)
