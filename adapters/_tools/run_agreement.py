"""How the processes of another launcher, or one that runs alone, agree on their variables."""

from __future__ import annotations

import json
import os
import secrets
import socket
from typing import Any

from .. import _network
from .._api import backend_choice
from .._api.startup import StartupDeadline, open_torch_bootstrap
from .._membership import store_address
from .._membership.launcher import Launch
from .._membership.topology import Topology
from .._transport.backend import Bootstrap
from .._waiting import Wait
from ..horovod import launcher as horovodrun
from .run_variables import Place, of_horovodrun, of_torchrun


def agree(launch: Launch, timeout: float) -> tuple[dict[str, str], socket.socket | None]:
    """This rank's variables, and on rank 0 the socket that listens at their port. Every rank calls it."""
    deadline = StartupDeadline(timeout)
    bootstrap = deadline.bootstrap = _open_bootstrap(launch, timeout, deadline.wait)
    backend_choice.check_size("torch", launch, bootstrap.size)
    rank, size = bootstrap.rank, bootstrap.size

    def all_gather(mine: Any) -> list[Any]:
        return [json.loads(text) for text in bootstrap.all_gather(json.dumps(mine).encode(), deadline.wait)]

    own = [_network.host_identity(), launch.local_rank, secrets.token_hex(8)]
    hosts, local_ranks, run_ids = zip(*all_gather(own), strict=True)
    address = store_address.open_port(all_gather, rank, hosts, os.environ.get("MASTER_ADDR"))
    bootstrap.close(deadline.wait)
    address.require_reachable()

    topology = Topology.gathered(rank, hosts, local_ranks, [False] * size)
    cross_ranks, nodes = topology.cross("rankgroup run"), list(dict.fromkeys(hosts))
    world = Place(rank, size)
    local = Place(topology.local_rank, len(topology.local("rankgroup run")))
    host = Place(nodes.index(hosts[rank]), len(nodes))
    cross = Place(cross_ranks.index(rank), len(cross_ranks))
    variables = of_torchrun(world, local, host, address.host, address.port, run_ids[0])
    return variables | of_horovodrun(world, local, cross), address.listener


def _open_bootstrap(launch: Launch, timeout: float, wait: Wait) -> Bootstrap:
    if launch.launcher == "horovodrun" and horovodrun.has_server():
        return horovodrun.ServerBootstrap(launch.rank, launch.size)
    return open_torch_bootstrap(launch, timeout, wait)
