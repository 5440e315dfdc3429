"""What the stricter rules, the checks and the threads cost."""

import dataclasses
import itertools
import statistics
import threading
import time
from collections.abc import Iterator
from unittest import mock

import torch

import rankgroup as rg
from rankgroup._api import current
from tests.resources import python_calls

from . import bare
from .measuring import KIB, MIB, Action, Row, medians, peak_memory, race, show_size


def rules() -> Iterator[Row]:
    for size in (4 * KIB, 16 * MIB):
        x, half = torch.zeros(size // 4), torch.zeros(size // 2, dtype=torch.bfloat16)
        plain, *strict = medians(
            [
                lambda x=x: rg.all_reduce_(x),
                lambda half=half: rg.all_reduce_(half),
                lambda x=x: rg.all_reduce_(x, "max"),
                lambda x=x: rg.all_reduce_(x, deterministic=True),
            ]
        )
        for name, seconds in zip(["bfloat16", "`max`", "`deterministic`"], strict, strict=True):
            yield Row(f"{name}, {show_size(size)}", "our float32 sum of as many bytes", seconds, plain)


def calls() -> Iterator[Row]:
    """The median of many counts, since a long wait makes more calls. On Horovod they include polling it."""
    x = torch.zeros(1)
    counts = [len(python_calls(lambda: rg.all_reduce_(x))) for _ in range(101)]
    yield Row("Python calls in a repeated `all_reduce_`", "", statistics.median(counts), 1)


def checks() -> Iterator[Row]:
    job = current.job()
    checked, unchecked = job.settings, dataclasses.replace(job.settings, checks=False)  # to take turns in one job

    def reduce_with(settings: object, x: torch.Tensor) -> None:
        job.settings = settings
        rg.all_reduce_(x)

    with mock.patch.object(job, "settings", checked):
        for size in (512 * KIB, 16 * MIB):
            x = torch.zeros(size // 4)
            rivals = {"with checks": lambda x=x: reduce_with(checked, x)}
            yield from race(f"`checks=False`, {show_size(size)}", lambda x=x: reduce_with(unchecked, x), rivals)


def overlap() -> Iterator[Row]:
    """Ranks that compute leave no core free here, so a sleep also stands in for work on an accelerator."""
    x, matrix = torch.zeros(64 * MIB // 4), torch.ones(512, 512)
    transfer, product = medians([lambda: rg.all_reduce_(x), lambda: matrix @ matrix])
    for name, work in [
        ("as long a sleep", lambda: time.sleep(transfer)),
        ("as long a computation", lambda: [matrix @ matrix for _ in range(round(transfer / product))]),
    ]:

        def together(work=work) -> None:
            pending = rg.all_reduce_(x, async_op=True)
            work()
            pending.wait()

        rivals = {"one after the other": lambda work=work: (rg.all_reduce_(x), work())}
        yield from race(f"async 64 MiB beside {name}", together, rivals)


def memory() -> Iterator[Row]:
    theirs, total = bare.calls().all_reduce_, 256 * MIB
    whole = torch.ones(total // 4)
    baseline = peak_memory(lambda: theirs(whole))
    for count, dtype in itertools.product([1, 1024], [torch.float32, torch.bfloat16]):
        name = f"{count} x {str(dtype).removeprefix('torch.')}"
        value = list(whole.view(dtype).chunk(count))
        extra = rg.all_reduce(max(peak_memory(lambda value=value: rg.all_reduce_(value)) - baseline, 0), "max")
        yield Row(f"memory: `all_reduce_` of 256 MiB in {name}, beyond the backend's", "the data", extra, total)

    # Each result has 256 MiB.
    size, data = rg.world_size(), bytes(range(256)) * MIB
    piece, parts = whole[: len(whole) // size // 4096 * 4096].view(4096, -1), whole.repeat(size).view(4096, -1)
    for name, call in [
        ("`all_gather(dim=1)`", lambda: rg.all_gather(piece, dim=1)),
        ("`reduce_scatter(dim=1)`", lambda: rg.reduce_scatter(parts, dim=1)),
        ("`broadcast` of `bytes`", lambda: rg.broadcast(data)),
    ]:
        yield Row(f"memory: {name}, 256 MiB", "the result", rg.all_reduce(peak_memory(call), "max"), total)


def idle() -> Iterator[Row]:
    """The backend's own threads are not counted: it has them without us."""
    peer = rg.rank() ^ 1
    yield Row("an idle job's threads", "a core", _cpu_use(lambda: time.sleep(1.2), rg.barrier), 1)
    for name, call in [("a barrier", rg.barrier), ("a `send_recv`", lambda: rg.send_recv(None, peer, peer))]:
        yield Row(f"an idle wait in {name}", "a core", _cpu_use(lambda: time.sleep(1.2 * (rg.rank() == 0)), call), 1)


def _cpu_use(pause: Action, call: Action) -> float:
    """On rank 1, in the second that begins 10 ms after the pause does."""

    def cpu_seconds() -> float:
        threads = [each for each in threading.enumerate() if each is not watcher]
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)

    def watch() -> None:
        for seconds in (0.01, 1):
            time.sleep(seconds)
            readings.append(cpu_seconds())

    readings, watcher = [], threading.Thread(target=watch)
    call()
    watcher.start()
    pause()
    call()
    watcher.join()
    return rg.broadcast(readings[1] - readings[0], 1)
