"""From `kill -9` of rank 0 to the next completed all_reduce: by `Group.recover`, and by a restart of torchrun's."""

import contextlib
import os
import re
import signal
import statistics
import time

import torch

import rankgroup as rg
from rankgroup._tools.launchers import PYTHON, TORCHRUN
from tests.whole_jobs import run

_RUNS = 3
_SUPERVISED = ["rankgroup", "run", "-n", "4", "--min-ranks", "3", "-m", "benchmarks.recovery"]


def report() -> str:
    restarted = TORCHRUN.command(4, "-m", "benchmarks.recovery")
    restarted.insert(3, "--max-restarts=1")
    lines = ["| Shared memory | `recover` | a torchrun restart | Ratio |", "| --- | --- | --- | --- |"]
    for sharing in ("on", "off"):
        ours, theirs = ([_measure(command, sharing) for _ in range(_RUNS)] for command in (_SUPERVISED, restarted))
        ratio = statistics.median(ours) / statistics.median(theirs)
        lines.append(f"| {sharing} | {_show(ours)} | {_show(theirs)} | {ratio:.2g} |")
    return "\n".join(lines)


def _show(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s [{min(seconds):.2f} to {max(seconds):.2f}]"


def _measure(command: list[str], sharing: str) -> float:
    status, output = run(command, PYTHON.environment(RANKGROUP_SHARED_MEMORY=sharing))
    if status:
        raise SystemExit(output)
    killed, reduced = (
        max(map(float, re.findall(rf"{event} at (\d+\.\d{{4}})", output))) for event in ("killed", "reduced")
    )
    return reduced - killed


def _note(event: str) -> None:
    os.write(1, f"{event} at {time.monotonic():.4f}\n".encode())


def _run_rank() -> None:
    rg.init()
    group, x = rg.Group.world(), torch.ones(1024)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        rg.barrier()
        if rg.rank() == 0:
            _note("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        with contextlib.suppress(rg.PeerFailedError, rg.GroupBrokenError):
            rg.all_reduce_(x)
        group = group.recover()  # under torchrun it fails, since the store has gone with rank 0
    rg.all_reduce_(x, group=group)
    _note("reduced")


if __name__ == "__main__":
    _run_rank()
