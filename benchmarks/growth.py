"""How costs grow with the number of leaves, of groups and of ranks."""

import dataclasses
import functools
import gc
import itertools
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch

import rankgroup as rg
from tests import in_process

from . import bare
from .measuring import Action, Row, peak_memory, race

Count = Callable[[str], AbstractContextManager[None]]

_UNITS = ["messages", "bytes", "store writes", "store reads"]


@dataclasses.dataclass
class _Prediction:
    index: int
    score: float
    label: str


# The name of a kind of item, how many of them a rank has, and how to make one.
_ITEMS = [
    ("strings with an accent", 20_000, lambda n: f"café {n}"),
    ("small dataclasses", 20_000, lambda n: _Prediction(n, n / 7, "cat")),
    ("NumPy scalars", 20_000, np.float32),
    ("three-key dicts", 20_000, lambda n: {"index": n, "score": n / 7, "label": "cat"}),
    ("ints", 1_000_000, int),
]


def leaves() -> Iterator[Row]:
    yield from small_items()

    def reducing(count: int) -> Action:
        nest = {f"leaf {n}": torch.zeros(8) for n in range(count)}
        return lambda: rg.all_reduce(nest)

    few, many = reducing(200), reducing(2000)
    yield from race("`all_reduce`, 2,000 leaves", many, {"200 leaves, ten times": lambda: [few() for _ in range(10)]})
    # Tracing is never stopped: Python crashes if that happens while Horovod's thread is releasing a tensor.
    tracemalloc.start()
    yield Row("memory: `all_reduce`, 2,000 leaves", "ten times that of 200", _traced(many), 10 * _traced(few))


def small_items() -> Iterator[Row]:
    gc.freeze()  # or scans of torch's own objects, as long as a whole call, keep falling on one rival's turn
    rival, theirs = "the backend's object gather", bare.calls().all_gather_object
    factors = (1, 10) if (rg.backend(), rg.world_size()) == ("torch", 2) else (1,)  # the larger size takes minutes
    for (name, count, make), factor in itertools.product(_ITEMS, factors):
        work, value = f"`all_gather`, {count * factor:,} {name}", [*map(make, range(count * factor))]
        actions = [functools.partial(gather, value) for gather in (rg.all_gather, theirs)]
        yield from race(work, actions[0], {rival: actions[1]})
        yield Row(f"memory: {work}", rival, *rg.all_reduce([max(peak_memory(each), 1) for each in actions], "max"))


def groups() -> str:
    """On 8 ranks that are threads, since 4 have too few subsets."""
    subsets = [ranks for size in (4, 3, 5, 2) for ranks in itertools.combinations(range(8), size)]

    def cost(count: int) -> tuple[float, int]:
        marks = []

        def program(section: Count) -> None:
            for action in (lambda g: rg.barrier(group=g), lambda g: rg.Group(g).free(), lambda g: None):
                with section("groups"):
                    if rg.rank() == 0:
                        marks.append((time.perf_counter(), tracemalloc.get_traced_memory()[0]))
                    for ranks in subsets[:: len(subsets) // count][:count]:
                        action(ranks)

        tracemalloc.start()
        in_process.run(8, program)
        tracemalloc.stop()
        return marks[2][0] - marks[0][0], marks[1][1] - marks[0][1]

    few, many = cost(20), cost(200)
    return f"200 groups beside 20: {many[0] / few[0]:.1f} times the time, {many[1] / few[1]:.1f} times the memory"


def counts() -> str:
    def program(count: Count) -> None:
        half = range(0, rg.world_size(), 2)
        with count("creating a group of half the ranks"):
            rg.barrier(group=half)
        with count("`all_reduce`, one float32"):
            rg.all_reduce(torch.ones(1))
        with count("`all_reduce`, a bfloat16 and a number"):
            rg.all_reduce([torch.ones(1, dtype=torch.bfloat16), 0.5])

    lines = [["Call", "Ranks", *_UNITS], ["---"] * 6]
    by_size = {size: in_process.run(size, program) for size in (8, 64, 512)}
    for name, (size, by_rank) in itertools.product(by_size[8][0], by_size.items()):
        columns = [[costs[name][unit] for costs in by_rank if costs[name]["messages"]] for unit in _UNITS]
        lines.append([name, str(size), *(f"{statistics.median_low(each):,} ({max(each):,})" for each in columns)])
    return "The median rank (and the busiest)\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _traced(action: Action) -> int:
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    action()
    return tracemalloc.get_traced_memory()[1] - before
