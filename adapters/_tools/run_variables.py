"""The environment variables of a rank under `rankgroup run`: those that torchrun sets, and those of horovodrun."""

import os
import re
import secrets
import socket
import zlib
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from .._errors import name_ranks
from .._membership.launcher import Launch, is_srun_without_pmi
from .._network import LOOPBACK, names_loopback
from .._process import is_installed
from .run_notes import say

if TYPE_CHECKING:
    from .._membership.hosts import Hosts


class Place(NamedTuple):
    rank: int
    size: int


def for_one_host(size: int, port: int, address: str = LOOPBACK) -> dict[int, dict[str, str]]:
    """Each rank's variables."""
    return _for_ranks(range(size), [0] * size, address, port, secrets.token_hex(8))


def _for_ranks(
    ranks: range, hosts: Sequence[Hashable], address: str, port: int, run_id: str
) -> dict[int, dict[str, str]]:
    """`hosts` has the host of every rank of the job."""
    by_host: dict[Hashable, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    variables = {}
    for rank in ranks:
        world, here = Place(rank, len(hosts)), by_host[hosts[rank]]
        local, node = Place(here.index(rank), len(here)), Place([*by_host].index(hosts[rank]), len(by_host))
        alike = [each[local.rank] for each in by_host.values() if len(each) > local.rank]
        cross = Place(alike.index(rank), len(alike))
        variables[rank] = of_torchrun(world, local, node, address, port, run_id) | of_horovodrun(world, local, cross)
    return variables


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
    rank, size, (topology, hosts, address, run_id, *_) = _meet(launch, timeout)
    cross_ranks = topology.cross("rankgroup run")
    nodes = list(dict.fromkeys(hosts))
    world = Place(rank, size)
    local = Place(topology.local_rank, len(topology.local("rankgroup run")))
    host = Place(nodes.index(hosts[rank]), len(nodes))
    cross = Place(cross_ranks.index(rank), len(cross_ranks))
    variables = of_torchrun(world, local, host, address.host, address.port, run_id)
    return variables | of_horovodrun(world, local, cross), address.listener


class Share(NamedTuple):
    """One supervisor's part of a job."""

    by_rank: dict[int, dict[str, str]]  # the variables of its own ranks
    first_ranks: Sequence[int]  # for every rank of the job, the first rank of its supervisor
    listener: socket.socket | None  # for the store, if this supervisor holds it


def agree_on_ranks(launch: Launch, count: int, timeout: float, *, is_by_host: bool) -> Share:
    """For a supervisor that starts `count` ranks. `launch` is its place among the job's supervisors."""

    def say_who_is_late(missing: Sequence[int]) -> None:
        hosts = name_ranks(missing).replace("rank", "node") if missing else "the other nodes"
        host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "29500")
        place = f" at {host}:{port}" if host else ""
        hint = ", which no other host can reach" if host and names_loopback(host) else ""
        say(f"node {launch.rank} of {launch.size} is waiting for {hosts}{place}{hint}")

    own, size, found = _meet(launch, timeout, count, say_who_is_late)
    starts = [*accumulate(found.extras, initial=0)]
    nodes = [node for node in range(size) for _ in range(found.extras[node])]
    hosts = [found.ids[node] if is_by_host else node for node in nodes]
    ranks, address = range(starts[own], starts[own + 1]), found.address
    by_rank = _for_ranks(ranks, hosts, address.host, address.port, found.job_id)
    return Share(by_rank, [starts[node] for node in nodes], address.listener)


def _meet(
    launch: Launch, timeout: float, extra: object = None, on_late: Callable[[Sequence[int]], None] | None = None
) -> tuple[int, int, "Hosts"]:
    """The launcher's processes find each other. Returns this one's number, and how many there are."""
    # These import torch, which `-n` on one host does only once it has started the ranks.
    from .._api import backend_choice
    from .._api.startup import open_torch_bootstrap
    from .._membership.hosts import TimedBootstrap, discover
    from ..horovod import launcher as horovodrun

    if launch.launcher == "srun" and (is_srun_without_pmi(launch) or not is_installed("mpi4py")):
        os.environ.update({**_of_slurm_step(), **{name: value for name, value in os.environ.items() if value}})
    bootstrap = TimedBootstrap(timeout, on_late)
    if launch.launcher == "horovodrun" and horovodrun.has_server():
        bootstrap.rounds = horovodrun.ServerBootstrap(launch.rank, launch.size)
    else:
        bootstrap.rounds = open_torch_bootstrap(launch, timeout, bootstrap.wait)
    rank, size = bootstrap.rounds.rank, bootstrap.rounds.size
    backend_choice.check_size("torch", launch, size)
    hosts = discover(bootstrap, launch, os.environ.get("MASTER_ADDR"), extra=extra)
    bootstrap.close()
    return rank, size, hosts


def _of_slurm_step() -> dict[str, str]:
    """The step's first host, and a port that differs from those of other steps and is not one that Linux hands out."""
    hosts, job, step = (os.environ.get(f"SLURM_{name}", "") for name in ("STEP_NODELIST", "JOB_ID", "STEP_ID"))
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]  # from gpu[08-11],big3
    port = 20_000 + zlib.crc32(f"{job}.{step}".encode()) % 9000
    return {"MASTER_ADDR": LOOPBACK if first == hosts else first, "MASTER_PORT": str(port)} if hosts else {}
