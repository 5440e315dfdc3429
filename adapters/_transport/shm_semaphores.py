"""How the members on one host wait for each other.

POSIX semaphores order the memory accesses around them, which plain flags would not do on ARM. They hold no lock, so a
member that is killed at any point leaves the others able to go on.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from functools import partial

from .interface import PeerGoneError
from .shm_segment import Segment

SIZE = 64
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
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(memory, index * SIZE))  # it keeps the memory mapped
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
