"""How the processes of another launcher, or one that runs alone, agree on their variables."""

from __future__ import annotations

import os
import socket

from .._api import backend_choice
from .._api.startup import open_torch_bootstrap
from .._membership.hosts import TimedBootstrap, discover
from .._membership.launcher import Launch
from ..horovod import launcher as horovodrun
from .run_variables import Place, of_horovodrun, of_torchrun


def agree(launch: Launch, timeout: float) -> tuple[dict[str, str], socket.socket | None]:
    """This rank's variables, and on rank 0 the socket that listens at their port. Every rank calls it."""
    bootstrap = TimedBootstrap(timeout)
    if launch.launcher == "horovodrun" and horovodrun.has_server():
        bootstrap.rounds = horovodrun.ServerBootstrap(launch.rank, launch.size)
    else:
        bootstrap.rounds = open_torch_bootstrap(launch, timeout, bootstrap.wait)
    rank, size = bootstrap.rounds.rank, bootstrap.rounds.size
    backend_choice.check_size("torch", launch, size)
    topology, hosts, address, run_id, *_ = discover(bootstrap, launch, os.environ.get("MASTER_ADDR"))
    bootstrap.close()

    cross_ranks = topology.cross("rankgroup run")
    nodes = list(dict.fromkeys(hosts))
    world = Place(rank, size)
    local = Place(topology.local_rank, len(topology.local("rankgroup run")))
    host = Place(nodes.index(hosts[rank]), len(nodes))
    cross = Place(cross_ranks.index(rank), len(cross_ranks))
    variables = of_torchrun(world, local, host, address.host, address.port, run_id)
    return variables | of_horovodrun(world, local, cross), address.listener
