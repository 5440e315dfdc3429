"""What a rank really holds, as the operating system and the store count it."""

import gc
import threading
from typing import NamedTuple

import psutil

import rankgroup as rg
from rankgroup._job import current
from rankgroup._lanes.recorder import RING
from rankgroup._testing.rank import sync


class Held(NamedTuple):
    descriptors: int
    threads: int
    store_keys: int
    objects: int
    memory: int


def held():
    """Every rank calls it. The recorder's ring is first filled with like entries, since it may grow that far."""
    for _ in range(RING):
        rg.barrier(group=[rg.rank()])
    for thread in threading.enumerate():
        if thread.name == "rankgroup-lane":
            thread.join()
    rg.barrier()  # on Horovod, by now non-members too have done their part
    sync()
    gc.collect()
    process, store = psutil.Process(), current.job().hosted_store
    counts = process.num_fds(), process.num_threads(), store.num_keys() if store else 0
    result = Held(*counts, len(gc.get_objects()), process.memory_info().rss)
    sync()
    return result


def assert_flat(before, after, memory):
    assert after[:3] == before[:3], f"{before} became {after}"
    assert after.objects - before.objects < 200, f"{before} became {after}"
    assert after.memory - before.memory < memory, f"{before} became {after}"
