"""How `init`, a call and the open files grow with the number of real ranks. They are forked, to fit in memory."""

import json
import os
import socket
import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import rankgroup as rg
from rankgroup._tools.launchers import PYTHON
from tests.whole_jobs import run

from .measuring import medians

_SIZES = (4, 8, 16, 32)
_RUNS = 3


def report() -> str:
    lines = [["Ranks", "`init`", "`all_reduce_`, 4 B", "over Gloo's own", "Descriptors: rank 0", "others"], ["---"] * 6]
    for size in _SIZES:
        runs = [_launch(size) for _ in range(_RUNS)]
        init, call, ratio, first, others = map(statistics.median, zip(*runs, strict=True))
        lines.append([str(size), f"{init:.2f} s", f"{call * 1e3:.2f} ms", f"{ratio:.2f}", str(first), str(others)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _launch(size: int) -> list[float]:
    environment = PYTHON.environment(RES_OPTIONS="attempts:0")  # or a resolver that drops torch's queries is timed too
    outcome = run(PYTHON.command(1, "-m", "benchmarks.ranks", size), environment, timeout=300)
    if outcome.status:
        raise SystemExit(outcome.output)
    return json.loads(outcome.output.splitlines()[-1])


def _rank(rank: int, size: int, address: str, all_started) -> None:
    all_started.wait()
    before, started = len(os.listdir("/proc/self/fd")), time.perf_counter()
    rg.init(rank=rank, world_size=size, address=address)
    init = rg.all_reduce(time.perf_counter() - started, "max")
    x = torch.zeros(1)
    ours, gloos = medians([lambda: rg.all_reduce_(x), lambda: dist.all_reduce(x)])
    first, *others = rg.all_gather(len(os.listdir("/proc/self/fd")) - before)
    if rank == 0:
        print(json.dumps([init, ours, ours / gloos, first, max(others)]), flush=True)


if __name__ == "__main__":
    size = int(sys.argv[1])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    mp.start_processes(_rank, (size, address, mp.get_context("fork").Barrier(size)), size, start_method="fork")
