"""What it costs to record a call and pass it on, as on GPUs and under `--observe`."""

import dataclasses
import functools
import sys
import time
from collections.abc import Iterator
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg

import rankgroup as rg
from rankgroup._api import current, settings
from rankgroup.torch import private
from tests.matrix import PYTHON
from tests.whole_jobs import run

from .measuring import Row, race
from .training import MODELS, replicated, step_with


def rows() -> Iterator[Row]:
    if rg.backend() == "torch":
        job = current.job()
        with mock.patch.object(job, "settings", dataclasses.replace(job.settings, observes=True)):
            observed = dist.new_group(backend="rankgroup")
        for width, batch, count in MODELS:
            ours, stock = (step_with(replicated, width, batch, group) for group in (observed, dist.new_group()))
            yield from race(f"an observed DDP step, {count} parameters", ours, {"Gloo": stock})


def report() -> str:
    return run(PYTHON.command(1, "-m", __name__), PYTHON.environment()).output


def _microseconds(group: dist.ProcessGroup) -> float:
    x, turns = torch.ones(1), []
    for _ in range(41):
        started = time.perf_counter()
        for _ in range(1000):
            dist.all_reduce(x, group=group)
        turns.append((time.perf_counter() - started) * 1e3)
    return sorted(turns)[20]


def main() -> None:
    """On torch's fake backend, which like NCCL returns at once, so that nothing else varies."""
    store, settings.overrides["observes"] = fake_pg.FakeStore(), True
    dist.init_process_group("fake", store=store, rank=0, world_size=1)
    stock = _microseconds(dist.group.WORLD)
    rg.init("single")
    private.redirect_backends(lambda size: True)
    timeout = functools.partial(getattr, dist.ProcessGroupGloo._Options(), "_timeout")
    with mock.patch.object(private, "timeouts_of", return_value={"cpu": timeout}):  # as if the backend were real
        observed = dist.new_group(backend="cpu:fake")
    added = [_microseconds(group) - stock for group in (observed, dist.group.WORLD)]
    sys.stdout.write(
        f"`dist.all_reduce` takes {stock:.1f} µs in torch. Observing it adds {added[0]:.1f} µs, "
        f"and passing it by on another backend's group {added[1]:.1f} µs."
    )


if __name__ == "__main__":
    main()
