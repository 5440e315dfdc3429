"""What a rank really holds, as the operating system and the store count it."""

import ctypes
import gc
import os
import re
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import psutil

import rankgroup as rg
from rankgroup import _cache, _thread_pool
from rankgroup._communicator.recorder import RING

from .internals import current, sync

LONG_LIVED_WORKERS = 4  # they last as long as the job
MAX_WORKERS = 8 + LONG_LIVED_WORKERS  # for calls on one group or pair, however many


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


def segments():
    """The size of each mapping of our shared memory."""
    ranges = re.findall(r"^(\w+)-(\w+) .*memfd:rankgroup", Path("/proc/self/maps").read_text(), re.M)
    return [int(end, 16) - int(start, 16) for start, end in ranges]


def segment_files():
    """The path of each descriptor of our shared memory."""
    return [path for path in Path("/proc/self/fd").iterdir() if "memfd:rankgroup" in os.path.realpath(path)]


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "rankgroup-worker"}


def python_calls(action):
    """The names of the Python functions that it calls, directly or not."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
    return names[1:]


class Held(NamedTuple):
    descriptors: int
    threads: int
    store_keys: int
    segments: int
    objects: int
    memory: int
    heap: int  # bytes that malloc has handed out, which shows leaks far too small for the resident size


def held():
    """Every rank calls it. The recorder's ring is first filled with like entries, since it may grow that far."""
    for _ in range(RING):
        rg.barrier(group=[rg.rank()])
    # On Horovod each busy group can take two threads, so heavy traffic may leave as many as the pool keeps.
    assert len(workers()) <= _thread_pool._MAX_IDLE + LONG_LIVED_WORKERS
    rg.barrier()  # on Horovod, by now non-members too have done their part
    _thread_pool.stop()  # how many idle threads it has by now is a matter of chance
    sync()
    _cache.clear_all()  # they fill slowly, up to a bound that has its own test
    for communicator in current.job().communicators.current():
        communicator.row_buffer.clear()  # so does this one
    current.job().communicators.recorder.statistics._recent.clear()  # and so do the last 10 seconds' totals
    gc.collect()
    process, store = psutil.Process(), current.job().hosted_store
    counts = process.num_fds(), process.num_threads(), store.num_keys() if store else 0, len(segments())
    result = Held(*counts, len(gc.get_objects()), resident(), heap())
    sync()
    return result


def assert_flat(before, after, memory):
    assert after[:4] == before[:4], f"{before} became {after}"
    assert after.objects - before.objects < 200, f"{before} became {after}"
    assert after.memory - before.memory < memory, f"{before} became {after}"
