"""How many ranks `rankgroup run` starts, and with which other hosts: from its options, PET_* and the outer launcher."""

import argparse
import os
from typing import NamedTuple

from .._membership.launcher import Launch, detect, is_torchrun_worker

_OURS = {
    "nnodes": ("M", "the number of hosts, on each of which this command is run"),
    "node_rank": ("I", "this host's number, from 0"),
    "master_addr": ("HOST", "the name or address of host 0"),
    "master_port": ("PORT", "a free port there (29500)"),
}
# torchrun's other options. With any of these it starts the ranks itself.
_TORCHRUNS = "rdzv_backend rdzv_endpoint rdzv_id rdzv_conf max_restarts monitor_interval start_method role log_dir"
_TORCHRUNS += " redirects tee local_ranks_filter local_addr logs_specs event_log_handler numa_binding signals_to_handle"
_TORCHRUNS += " shutdown_timeout duplicate_stdout_filters duplicate_stderr_filters"
_REFUSED = {
    "no_python": "name a Python script, which may run that program",
    "run_path": "leave it out",
    "virtual_local_rank": "use torchrun -m rankgroup run",
}


class UsageError(Exception):
    """Its text names the settings."""


class Setting(NamedTuple):
    value: str
    source: str  # as the user has spelled it

    def __str__(self) -> str:
        return f"{self.source}{' ' if self.source.startswith('-') else '='}{self.value}"

    def number(self, least: int, what: str, most: float = float("inf")) -> int:
        if not (self.value.isdecimal() and least <= int(self.value) <= most):
            raise UsageError(f"{self.source} must be {what}, got {self.value!r}")
        return int(self.value)


class Size(NamedTuple):
    ranks: int | None  # how many this command starts. With None, it is a rank itself
    launch: Launch  # its place among the commands of the job
    is_by_host: bool  # whether commands on one host number their local ranks together. torchrun's do not
    port: int  # for a job of one command; 0 for any
    source: str  # the setting that gives `ranks`, if one does


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, *others: str, **options: str) -> None:
        spellings = dict.fromkeys([*others, f"--{name.replace('_', '-')}", f"--{name}"])
        parser.add_argument(*spellings, dest=name, **options)  # type: ignore[arg-type]

    add("nproc_per_node", "-n", metavar="N", help="start N ranks on this host; or auto, gpu or cpu, for one on each")
    for name, (metavar, text) in _OURS.items():
        add(name, metavar=metavar, help=text)
    for name in _TORCHRUNS.split():
        add(name, *{"redirects": ["-r"], "tee": ["-t"]}.get(name, []), help=argparse.SUPPRESS)
    for name in ("standalone", *_REFUSED):
        add(name, action="store_true", help=argparse.SUPPRESS)


def setting(arguments: argparse.Namespace, name: str) -> Setting | None:
    """As in torchrun, an option's default is the variable PET_NAME. A rank has only inherited that."""
    if (given := getattr(arguments, name)) is not None:
        return Setting(given.strip(), "-n" if name == "nproc_per_node" else f"--{name.replace('_', '-')}")
    variable = f"PET_{name.upper()}"
    value = "" if is_torchrun_worker() else os.environ.get(variable, "").strip()
    return Setting(value, variable) if value else None


def for_torchrun(arguments: argparse.Namespace) -> list[str]:
    """Python's arguments for running torchrun, if only that can do what has been asked."""
    for name, remedy in _REFUSED.items():
        if getattr(arguments, name):
            raise UsageError(f"torchrun's --{name.replace('_', '-')} is not supported; {remedy}")
    names = ("nproc_per_node", *_OURS, *_TORCHRUNS.split())
    given = {name: found.value for name in names if (found := setting(arguments, name))}
    is_elastic = ":" in given.get("nnodes", "")
    if not (is_elastic or given.keys() & _TORCHRUNS.split()):
        return []
    program = "torch.distributed.run"
    if _is_standalone(arguments):
        given = {name: value for name, value in given.items() if not name.startswith(("master_", "rdzv_"))}
    elif not (is_elastic or ("rdzv_endpoint" in given and "nnodes" in given)):  # or its rendezvous numbers the nodes
        launch = read(arguments, needs_address="rdzv_endpoint" not in given).launch
        if not launch.tells_size:
            raise UsageError(f"{launch.launcher} does not say how many it has started; pass --nnodes and --node-rank")
        if launch.size > 1:
            masters = {name.lower(): os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT")}
            if not (masters["master_addr"] or "rdzv_endpoint" in given):
                raise UsageError("with torchrun's own options, several nodes need --master-addr or --rdzv-endpoint")
            given |= {"nnodes": str(launch.size), "node_rank": str(launch.rank), **masters}
    if given.get("nnodes", "1") == "1" and not any(name.startswith(("master_", "rdzv_")) for name in given):
        program = f"{__package__}.torchrun"  # which listens on loopback
    return ["-m", program, *(f"--{name}={value}" for name, value in given.items() if value)]


def read(arguments: argparse.Namespace, *, needs_address: bool = True) -> Size:
    """It puts the master's address in the environment, where the commands look for each other."""
    per_node, nnodes, node_rank, address, port = (setting(arguments, name) for name in ("nproc_per_node", *_OURS))
    count, source = (_count(per_node), per_node.source) if per_node else (None, "")
    nodes = nnodes.number(1, "a number of hosts from 1 up") if nnodes else None
    own = node_rank.number(0, "a number from 0 up") if node_rank else 0
    port_number = port.number(1, "a port from 1 to 65535", 65535) if port else 0
    if _is_standalone(arguments):
        if nnodes and nodes != 1:
            raise UsageError(f"--standalone is for one host, but {nnodes} is given")
        return Size(count or 1, Launch("python"), True, 0, source)
    outer = _outer_launch(per_node, count or 1, nodes)
    if outer.size > 1 and outer.tells_size:
        _check_against_outer(outer, nnodes, node_rank, count)
    elif nnodes and nodes != 1 and not node_rank:
        raise UsageError(f"{nnodes} needs --node-rank or PET_NODE_RANK, from 0 to {int(nnodes.value) - 1}")
    if own >= (nodes or outer.size):
        raise UsageError(f"{node_rank} is too high for {nnodes or 'a job of one host; pass --nnodes'}")

    given = {"MASTER_ADDR": address, "MASTER_PORT": port}
    os.environ.update({name: each.value for name, each in given.items() if each and not is_torchrun_worker()})
    if nodes is None or (nodes == outer.size and outer.tells_size):
        return Size(count or (1 if nodes == 1 else None), outer, True, port_number, source)
    if needs_address and nodes > 1 and not os.environ.get("MASTER_ADDR", "").strip():
        raise UsageError(f"{nnodes} needs --master-addr, PET_MASTER_ADDR or MASTER_ADDR: the address of host 0")
    return Size(count or 1, Launch("torchrun", own, nodes), False, port_number, source)


def count_for_joining(arguments: argparse.Namespace) -> int:
    for name in ("min_ranks", "standalone", *_OURS, *_TORCHRUNS.split(), *_REFUSED):
        if getattr(arguments, name):
            raise UsageError(f"--{name.replace('_', '-')} is for the job itself, and cannot go with --join")
    per_node = setting(arguments, "nproc_per_node")
    return _count(per_node) if per_node else 1


def _is_standalone(arguments: argparse.Namespace) -> bool:
    return arguments.standalone or (os.environ.get("PET_STANDALONE", "").strip() == "1" and not is_torchrun_worker())


def _outer_launch(per_node: Setting | None, count: int, nodes: int | None) -> Launch:
    """A batch script may export WORLD_SIZE alone, as the number of all ranks."""
    if not per_node or "RANK" in os.environ or not (total := os.environ.get("WORLD_SIZE", "").strip()):
        return detect()
    outer = detect({name: value for name, value in os.environ.items() if name != "WORLD_SIZE"})
    if not outer.tells_size:
        return detect()
    if total not in (str(nodes := nodes or outer.size), str(nodes * count)):
        raise UsageError(f"WORLD_SIZE={total} is set, but {per_node} on {nodes} node(s) makes {nodes * count} ranks")
    return outer


def _check_against_outer(outer: Launch, nnodes: Setting | None, node_rank: Setting | None, count: int | None) -> None:
    is_by_hand = outer.launcher == "torchrun" and not is_torchrun_worker()
    told = f"RANK={outer.rank} and WORLD_SIZE={outer.size} make" if is_by_hand else f"{outer.launcher} makes"
    # Kubeflow's WORLD_SIZE may count the ranks, while its RANK counts the hosts.
    factors = (1, count or 1) if is_by_hand and node_rank else (1,)
    if nnodes and outer.size not in [int(nnodes.value) * factor for factor in factors]:
        raise UsageError(f"{nnodes} is given, but {told} this process one of {outer.size}")
    if node_rank and int(node_rank.value) != outer.rank:
        raise UsageError(f"{node_rank} is given, but {told} this process number {outer.rank}")


def _count(per_node: Setting) -> int:
    if (kind := per_node.value.lower()) not in ("auto", "gpu", "cpu"):
        return per_node.number(1, "a number of ranks from 1 up")
    gpus = 0
    if kind != "cpu":
        import torch  # only now, since it takes seconds

        gpus = torch.accelerator.device_count()
    if kind == "gpu" and not gpus:
        raise UsageError(f"{per_node} is given, but torch finds no GPU on this host")
    return gpus or len(os.sched_getaffinity(0))
