"""What it costs to be watched, and to compare replicas."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Iterator
from unittest import mock

import torch

import rankgroup as rg
from rankgroup._api import current

from .measuring import Action, Row, race
from .training import MODELS, replicated, step_with

_TURNS = 9
_SECONDS_A_TURN = 3.0


def rows() -> Iterator[Row]:
    value = [torch.arange(n, n + (1 << 20), dtype=torch.float32) for n in range(32)]
    copies = [*map(torch.empty_like, value)]
    yield from race(
        "check_replicas, 128 MiB",
        lambda: rg.check_replicas(value),
        {"one copy": lambda: torch._foreach_copy_(copies, value)},
    )
    if rg.backend() == "torch":
        width, batch, count = MODELS[0]
        step = step_with(replicated, width, batch, torch.distributed.new_group(backend="rankgroup"))
        yield _counting(step, f"a DDP step, {count} parameters")
        turns = [(_seconds(step, _watched), _seconds(step, contextlib.nullcontext)) for _ in range(_TURNS)]
        watched, alone = map(statistics.median, zip(*rg.all_reduce(turns, "max"), strict=True))
        yield Row("that step under `status --watch`", "the step alone", watched, alone)


def _counting(step: Action, work: str) -> Row:
    """Timed by itself, since it is far below the noise of a step."""
    counts, spent = current.job().communicators.recorder.statistics, []

    def timed() -> None:
        started = time.perf_counter()
        count_batch()
        spent.append(time.perf_counter() - started)

    count_batch, started = counts.count_batch, time.perf_counter()
    with mock.patch.object(counts, "count_batch", timed):
        for _ in range(4000):
            step()
    return Row(f"the statistics of {work}", "the step", sum(spent) / 4000, (time.perf_counter() - started) / 4000)


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    """The command itself runs at the lowest priority, as if it had a core of its own."""
    command = ["nice", "-n", "19", "rankgroup", "status", "--watch", "--json", current.job().identity]
    with subprocess.Popen(command if rg.rank() == 0 else ["true"], stdout=subprocess.PIPE) as watcher:
        assert watcher.stdout
        watcher.stdout.readline()
        yield
        watcher.terminate()


def _seconds(step: Action, context: type) -> float:
    with context():
        rg.barrier()
        started, steps = time.perf_counter(), 0
        while rg.all_reduce(time.perf_counter() - started, "max") < _SECONDS_A_TURN:
            for _ in range(100):
                step()
            steps += 100
        return (time.perf_counter() - started) / steps
