"""The environment variables of a rank under `rankgroup run`: those that torchrun sets, and those of horovodrun."""

import os
import secrets
import socket
from typing import NamedTuple

from .._membership.launcher import Launch
from .._network import LOOPBACK


class Place(NamedTuple):
    rank: int
    size: int


def for_one_host(size: int, port: int) -> dict[int, dict[str, str]]:
    """Each rank's variables."""
    run_id = secrets.token_hex(8)
    only_host = Place(0, 1)
    places = [Place(rank, size) for rank in range(size)]
    return {
        each.rank: of_torchrun(each, each, only_host, LOOPBACK, port, run_id) | of_horovodrun(each, each, only_host)
        for each in places
    }


def of_torchrun(world: Place, local: Place, host: Place, address: str, port: int, run_id: str) -> dict[str, str]:
    variables = {
        **dict.fromkeys(["RANK", "ROLE_RANK"], world.rank),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], world.size),
        **dict.fromkeys(["TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"], 0),
        "LOCAL_RANK": local.rank,
        "LOCAL_WORLD_SIZE": local.size,
        "GROUP_RANK": host.rank,
        "GROUP_WORLD_SIZE": host.size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in variables.items()}


def of_horovodrun(world: Place, local: Place, cross: Place) -> dict[str, str]:
    variables = {"HOROVOD_HOSTNAME": socket.gethostname()}
    for prefix, place in {"HOROVOD": world, "HOROVOD_LOCAL": local, "HOROVOD_CROSS": cross}.items():
        variables |= {f"{prefix}_RANK": str(place.rank), f"{prefix}_SIZE": str(place.size)}
    return variables


def of_horovodrun_under_torchrun() -> dict[str, str]:
    world, local, host = (
        Place(int(os.environ.get(f"{prefix}RANK", 0)), int(os.environ.get(f"{prefix}WORLD_SIZE", 1)))
        for prefix in ("", "LOCAL_", "GROUP_")
    )
    return of_horovodrun(world, local, host)


def agree(launch: Launch, timeout: float) -> tuple[dict[str, str], socket.socket | None]:
    """Under another launcher, or alone: this rank's variables, and on rank 0 the socket that listens at their port."""
    # These import torch, which `-n` does only once it has started the ranks.
    from .._api import backend_choice
    from .._api.startup import open_torch_bootstrap
    from .._membership.hosts import TimedBootstrap, discover
    from ..horovod import launcher as horovodrun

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
