"""Timing rivals against each other, and watching memory."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import rankgroup as rg

KIB, MIB = 1 << 10, 1 << 20

_TURNS, _FEWEST_TURNS = 15, 5
_SECONDS_A_RACE = 10
_SECONDS_A_TURN = 0.02

Action = Callable[[], object]


class Row(NamedTuple):
    """`ours` and `theirs` are seconds, or bytes."""

    work: str
    beside: str
    ours: float
    theirs: float


def race(work: str, ours: Action, rivals: Mapping[str, Action]) -> list[Row]:
    own, *others = medians([ours, *rivals.values()])
    return [Row(work, name, own, seconds) for name, seconds in zip(rivals, others, strict=True)]


def medians(actions: list[Action]) -> list[float]:
    """They take turns. A turn is about 20 ms of calls, and counts as long as it took the slowest rank."""
    estimates = []
    for action in actions:
        action()
        estimates.append(rg.all_reduce(_time(action, 2), "max"))
    repeats = [max(round(_SECONDS_A_TURN / seconds), 1) for seconds in estimates]
    rounds = min(max(int(_SECONDS_A_RACE / sum(estimates)), _FEWEST_TURNS), _TURNS)
    turns = [[_time(action, count) for action, count in zip(actions, repeats, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*rg.all_reduce(turns, "max"), strict=True)]


def peak_memory(action: Action) -> int:
    """How far this rank's resident memory rises during it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    rg.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water_mark()
    action()
    return _high_water_mark() - before


def show_size(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def _time(action: Action, count: int) -> float:
    rg.barrier()
    started = time.perf_counter()
    for _ in range(count):
        action()
    return (time.perf_counter() - started) / count


def _high_water_mark() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * KIB
