"""The environment variables of a rank: those that torchrun sets, and those that horovodrun sets."""

from __future__ import annotations

import os
import secrets
import socket
from typing import NamedTuple

from .._network import LOOPBACK


class Place(NamedTuple):
    rank: int
    size: int


def for_one_host(size: int, port: int) -> dict[int, dict[str, str]]:
    """Each rank's variables."""
    run_id, only_host = secrets.token_hex(8), Place(0, 1)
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
