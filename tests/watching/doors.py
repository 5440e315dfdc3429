"""The same few calls through each API, and asking for the status from inside a rank."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import rankgroup as rg
import rankgroup.integrations.horovod as hvd

from ..internals import current, harness, sync
from ..torch_backend.worlds import default_group

DOORS = ["rg", "dist", "observed", "hvd"]
GROUPS = [(0, 1, 2), (2, 3), (0, 1)]

on_ranks = pytest.mark.ranks(4, launchers=["torchrun"], init=None)


def doors(*routine, among=DOORS):
    """`make soak` runs the others."""
    marks = {door: () if door in routine else pytest.mark.soak for door in among}
    return pytest.mark.parametrize("door", [pytest.param(door, marks=marks[door]) for door in among])


class Calls(NamedTuple):
    total: Callable  # of a number, on the world or on one of `GROUPS`
    send: Callable | None = None
    recv: Callable | None = None


@contextlib.contextmanager
def entered(door, folder):
    if door == "rg":
        rg.init(timeout=40)
        yield Calls(
            lambda x, ranks=None: rg.all_reduce_(torch.tensor([x * 1.0]), group=ranks).item(),
            lambda peer: rg.send(torch.ones(1), peer),
            rg.recv,
        )
    elif door == "hvd":
        sets = {ranks: hvd.ProcessSet(ranks) for ranks in GROUPS} | {None: hvd.global_process_set}
        hvd.init(process_sets=[sets[ranks] for ranks in GROUPS])
        yield Calls(
            lambda x, ranks=None: hvd.synchronize(
                hvd.allreduce_async(torch.tensor([x * 1.0]), op=hvd.Sum, process_set=sets[ranks])
            ).item()
        )
        sync()
        hvd.shutdown()
    else:
        with default_group(folder, "observed" if door == "observed" else "rankgroup"):
            groups = {ranks: dist.new_group([*ranks]) for ranks in GROUPS}

            def total(x, ranks=None):
                dist.all_reduce(x := torch.tensor([x * 1.0]), group=groups.get(ranks))
                return x.item()

            yield Calls(total, lambda peer: dist.send(torch.ones(1), peer), lambda peer: dist.recv(torch.ones(1), peer))


def command(*options):
    return ["rankgroup", "status", current.job().identity, *map(str, options)]


def ask(*options):
    return subprocess.run(command(*options), capture_output=True, text=True, timeout=30, check=True).stdout


def ask_for_json(*options):
    (job,) = json.loads(ask("--json", *options))["jobs"]
    return job


def asked_while_running(step, calls, question=ask_for_json, steps_before=25):
    """Repeat the step until rank 0 has the answer, which all ranks return."""
    for _ in range(steps_before):
        step()
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(question) if harness.number == 0 else None
        while not calls.total(bool(asking and asking.done())):
            for _ in range(3):
                step()
    return sync(asking and asking.result())[0]


def here():
    return sys._getframe(1).f_lineno
