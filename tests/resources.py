"""What a rank really holds, as the operating system and the store count it."""

import ctypes
import gc
import re
from pathlib import Path
from typing import NamedTuple

import psutil

import rankgroup as rg
from rankgroup._job import current
from rankgroup._lanes.recorder import RING
from rankgroup._testing.rank import sync

MOST_LANES_AT_ONCE = 8


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "_ _ _ _ mapped _ _ in_use _ _".split()]  # noqa: SIM905


def heap():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.in_use + info.mapped


def resident():
    """Without the pages of libraries: the first wait on Gloo that runs out reads 2 MB of them, whenever that comes."""
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text()))) << 10


class Held(NamedTuple):
    descriptors: int
    threads: int
    store_keys: int
    objects: int
    memory: int
    heap: int  # bytes that malloc has handed out, which shows leaks far too small for the resident size


def held():
    """Every rank calls it. The recorder's ring is first filled with like entries, since it may grow that far."""
    for _ in range(RING):
        rg.barrier(group=[rg.rank()])
    crew = current.job().lanes._crew
    assert len(crew._threads) <= MOST_LANES_AT_ONCE
    crew.stop()  # how many it has by now is a matter of chance
    rg.barrier()  # on Horovod, by now non-members too have done their part
    sync()
    gc.collect()
    process, store = psutil.Process(), current.job().hosted_store
    counts = process.num_fds(), process.num_threads(), store.num_keys() if store else 0
    result = Held(*counts, len(gc.get_objects()), resident(), heap())
    sync()
    return result


def assert_flat(before, after, memory):
    assert after[:3] == before[:3], f"{before} became {after}"
    assert after.objects - before.objects < 200, f"{before} became {after}"
    assert after.memory - before.memory < memory, f"{before} became {after}"
