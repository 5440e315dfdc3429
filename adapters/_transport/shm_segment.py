"""The memory that the members on one host share, and how they wait for each other in it.

It is a `memfd`: it has no name, does not count against the size of /dev/shm, takes pages only where it is touched, and
goes with the last process that holds it.

POSIX semaphores order the memory accesses around them, which plain flags would not do on ARM. They hold no lock, so a
member that is killed at any point leaves the others able to go on.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from .. import _process
from .interface import PeerGoneError

BYTES_PER_RANK = 7 << 20

_CLOSE_ON_EXEC = 1

# The `mmap` module keeps a second descriptor, which a forked child could not close. Many Pythons lack `memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Segment:
    """It stays mapped for as long as any view of it exists, so a late reader cannot crash the process.

    Each member locks one byte of the file. The kernel releases that lock however the process ends, and a forked child
    does not inherit it. So the lock tells whether a member is still there, across PID namespaces too.
    """

    def __init__(self, descriptor: int, ranks: Sequence[int], rank: int) -> None:
        """Takes over the descriptor. `ranks` are the world ranks of the members on this host."""
        self._close_descriptor = _when_collected(self, os.close, descriptor)
        _process.close_in_children(self)
        self.descriptor, self.ranks, self.own = descriptor, ranks, ranks.index(rank)
        self._memory = memoryview(b"")

    @classmethod
    def create(cls, ranks: Sequence[int], rank: int) -> Segment:
        segment = cls(_checked(_libc.memfd_create(b"rankgroup", _CLOSE_ON_EXEC)), ranks, rank)
        os.fchmod(segment.descriptor, 0o600)
        os.ftruncate(segment.descriptor, len(ranks) * BYTES_PER_RANK)
        return segment

    def map(self) -> None:
        size, access = len(self.ranks) * BYTES_PER_RANK, mmap.PROT_READ | mmap.PROT_WRITE
        address = _checked(_libc.mmap(None, size, access, mmap.MAP_SHARED, self.descriptor, 0))
        _libc.madvise(address, size, mmap.MADV_DONTFORK)
        mapping = (ctypes.c_char * size).from_address(address)
        _when_collected(mapping, _unmap, address, size, os.getpid())
        self._memory = memoryview(mapping).cast("B")
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.own)

    def part_of(self, member: int) -> memoryview:
        return self._memory[member * BYTES_PER_RANK : (member + 1) * BYTES_PER_RANK]

    def has_left(self, member: int) -> bool:
        """Whether its process has ended, or has closed the segment."""
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, member)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        self._close_descriptor()
        self._memory = memoryview(b"")


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _when_collected(owner: object, release: Callable[..., None], *arguments: int) -> Callable[[], object]:
    finalizer = weakref.finalize(owner, release, *arguments)
    finalizer.atexit = False  # pending calls still run during exit
    return finalizer


def _unmap(address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child may have something else at this address
        _libc.munmap(address, size)


_SEMAPHORE_BYTES = 64
"""The bytes that a semaphore takes: a cache line of its own."""

TAKEN = 0

# Falling asleep and being woken takes longer than a small call, so a wait polls for this many seconds first.
# It yields the core between polls, since ranks may outnumber cores.
_SPIN = 0.0004

_LONGEST_SLEEP_WITHOUT_PROGRESS = 0.005

_holding_gil, _releasing_gil = ctypes.PyDLL(None), ctypes.CDLL(None)
_yield_core = _releasing_gil.sched_yield
_Timespec = ctypes.c_long * 2

Progress = Callable[[], object] | None
"""See `Transport.make_progress`."""


class Semaphore:
    """One member posts to it, and one other waits on it. `peer` is whichever of those is not this rank."""

    def __init__(self, memory: memoryview, index: int, peer: int) -> None:
        self.peer = peer
        self._pointer = ctypes.byref(
            ctypes.c_char.from_buffer(memory, index * _SEMAPHORE_BYTES)
        )  # it keeps the memory mapped
        self.post: Callable[[], int] = partial(_holding_gil.sem_post, self._pointer)
        self.try_wait: Callable[[], int] = partial(_holding_gil.sem_trywait, self._pointer)
        """Takes a post if there is one, and then returns `TAKEN`. Wrapping it in Python would slow every small call."""

    def initialize(self, posts: int = 0) -> None:
        _holding_gil.sem_init(self._pointer, 1, posts)

    def spin(self, seconds: float) -> bool:
        until, try_wait = time.monotonic() + seconds, self.try_wait
        while try_wait() != TAKEN:
            if time.monotonic() >= until:
                return False
            _yield_core()
        return True

    def sleep(self, seconds: float) -> bool:
        """Returns whether it took a post. A signal ends it early."""
        # It has to be the wall clock, since `sem_clockwait` needs a newer glibc than torch does.
        whole, nanoseconds = divmod(time.clock_gettime_ns(time.CLOCK_REALTIME) + int(seconds * 1e9), 10**9)
        return not _releasing_gil.sem_timedwait(self._pointer, _Timespec(whole, nanoseconds))


class Waiter:
    """Waits on a segment's semaphores, and notices when the member that should post has gone."""

    def __init__(self, segment: Segment, make_progress: Progress) -> None:
        self._segment, self._make_progress = segment, make_progress
        self._is_overdue = False  # the latest wait ran out, so the next one does not spin

    def take(self, awaited: list[Semaphore], seconds: float) -> bool:
        """Take a post from each, and remove it from the list. Returns whether none is left."""
        until = time.monotonic() + seconds
        while awaited:
            is_taken = awaited[-1].spin(0 if self._is_overdue else min(_SPIN, seconds))
            self._is_overdue = not (is_taken or self._sleep(awaited[-1], until))
            if self._is_overdue:
                self._check_presence(awaited)
                return not awaited
            awaited.pop()
        return True

    def _sleep(self, semaphore: Semaphore, until: float) -> bool:
        while (left := until - time.monotonic()) > 0:
            if self._make_progress:
                self._make_progress()
                left = min(left, _LONGEST_SLEEP_WITHOUT_PROGRESS)
            if semaphore.sleep(left):
                return True
        return False

    def _check_presence(self, awaited: list[Semaphore]) -> None:
        for semaphore in [each for each in awaited if self._segment.has_left(each.peer)]:
            if semaphore.try_wait() != TAKEN:
                raise PeerGoneError(self._segment.ranks[semaphore.peer])
            awaited.remove(semaphore)  # it posted before it left
