"""Two hosts with two ranks each: within each host first, beside the flat route. It needs root, for the namespaces."""

import json
import subprocess
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch

import rankgroup as rg
from tests.hosts.network import ADDRESSES, spread, two_hosts
from tests.internals import communicator_of
from tests.matrix import LAUNCHERS, NATURAL
from tests.whole_jobs import run

from .measuring import MIB, Action, Row, race, show_size

_LIMIT = "tc qdisc add dev eth0 root tbf rate 1gbit burst 512kb latency 50ms"


def report() -> str:
    lines = [["Link", "Work", *NATURAL], ["---"] * (2 + len(NATURAL))]
    with two_hosts():
        lines += _measure("unlimited")
        for host in ADDRESSES:
            subprocess.run(["on", host, *_LIMIT.split()], check=True, timeout=30)
        lines += _measure("1 Gbit/s")
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _measure(link: str) -> list[list[str]]:
    columns = []
    for launcher in (spread(LAUNCHERS[name]) for name in NATURAL):
        outcome = run(launcher.command(4, "-m", "benchmarks.hosts"), launcher.environment(), timeout=600)
        if outcome.status:
            raise SystemExit(outcome.output)
        columns.append([Row(*row) for row in json.loads(outcome.output.partition("rows: ")[2].splitlines()[0])])
    return [[link, rows[0].work, *(f"{r.ours / r.theirs:.2f}" for r in rows)] for rows in zip(*columns, strict=True)]


def _rows() -> Iterator[Row]:
    connection, size = communicator_of(range(rg.world_size())).connection, rg.world_size()

    def flat(action: Action) -> None:
        with mock.patch.object(connection, "shared_memory", None):
            action()

    for name in ("all_reduce_", "reduce_scatter", "broadcast_", "all_gather"):
        for nbytes in (MIB, 16 * MIB):
            action = partial(getattr(rg, name), torch.zeros(nbytes // 4 // (size if name == "all_gather" else 1)))
            yield from race(f"`{name}`, {show_size(nbytes)}", action, {"the flat route": partial(flat, action)})


if __name__ == "__main__":
    rg.init()
    rows = list(_rows())
    if rg.rank() == 0:
        print("rows:", json.dumps(rows), flush=True)
