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


def set_as_torchrun(launch: Launch, timeout: float) -> None:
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
    variables = {
        **dict.fromkeys(["RANK", "ROLE_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], size),
        **dict.fromkeys(["TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"], 0),
        "LOCAL_RANK": topology.local_rank,
        "LOCAL_WORLD_SIZE": len(topology.local("rankgroup run")),
        "GROUP_RANK": nodes.index(hosts[rank]),
        "GROUP_WORLD_SIZE": len(nodes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": route[0],
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


def _open_bootstrap(launch: Launch, timeout: float, wait: Wait) -> Bootstrap:
    if launch.launcher == "horovodrun" and horovodrun.has_server():
        return horovodrun.ServerBootstrap(launch.rank, launch.size)
    return open_torch_bootstrap(launch, timeout, wait)
