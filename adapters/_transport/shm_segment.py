"""The memory that the members on one host share, and how they notice that one of them has gone.

It is a `memfd`: it has no name, does not count against the size of /dev/shm, takes pages only where it is touched, and
goes with the last process that holds it. The compiled code maps it, and does all the reading and writing.
"""

import fcntl
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from .. import _process

try:
    from . import _native as native
except ImportError:
    IS_COMPILED = False
else:
    IS_COMPILED = True

__all__ = ["IS_COMPILED", "Progress", "Segment", "native"]

T = TypeVar("T")

Progress = Callable[[], object] | None
"""See `Transport.make_progress`."""

_LONGEST_WAIT_WITHOUT_PROGRESS = 0.005


class Segment:
    """Each member locks one byte of the file. The kernel releases that lock however the process ends, and a forked
    child does not inherit it. So the lock tells whether a member is still there, across PID namespaces too.
    """

    make_progress: Progress = None

    def __init__(self, descriptor: int, ranks: Sequence[int], rank: int) -> None:
        """Takes over the descriptor. `ranks` are the world ranks of the members on this host."""
        self._close_descriptor = weakref.finalize(self, os.close, descriptor)
        self._close_descriptor.atexit = False  # pending calls still run during exit
        _process.close_in_children(self)
        self.descriptor, self.ranks, self.own = descriptor, ranks, ranks.index(rank)

    def join(self, make_progress: Progress) -> None:
        self.make_progress = make_progress
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.own)

    def has_left(self, member: int) -> bool:
        """Whether its process has ended, or has closed the segment."""
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, member)
        except BlockingIOError:
            return False
        return True

    def poll(self, poll: Callable[[float], T], seconds: float, is_woken: Callable[[], bool] = bool) -> T:
        """`poll(seconds)`, with the backend's transfers going on meanwhile. It has failed if it gives None or False."""
        until = time.monotonic() + seconds
        while self.make_progress and time.monotonic() + _LONGEST_WAIT_WITHOUT_PROGRESS < until:
            result = poll(_LONGEST_WAIT_WITHOUT_PROGRESS)
            if is_woken() or (result is not None and result is not False):
                return result
            self.make_progress()
        return poll(until - time.monotonic())

    def close(self) -> None:
        self._close_descriptor()
