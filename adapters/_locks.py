"""Locks that a `with` statement always releases, even if a signal handler raises just as it begins.

Those of `threading` are, except on Python 3.14, which runs handlers after a built-in `__enter__` has returned but
before the block is entered (CPython's gh-148874). On Python 3.10 a second interrupt within microseconds of the first
can make the interpreter skip any `__exit__`, which no lock can prevent.
"""

import contextlib
import sys
import threading
from operator import attrgetter
from typing import TYPE_CHECKING, Any

__all__ = ["Doorbell", "Lock", "RLock"]


class _Lock:
    _create: Any = staticmethod(threading.Lock)

    def __init__(self) -> None:
        self._lock = lock = self._create()
        self.acquire, self.release, self.locked = lock.acquire, lock.release, lock.locked
        self._acquisitions = iter(lock.acquire, None)

    def __enter__(self) -> None:
        # Handlers run after a call, but not after a step of an iterator, or after a Python function has returned.
        for _ in self._acquisitions:
            return

    __exit__ = property(attrgetter("_lock.__exit__"))  # built in, so no handler runs before it


class _RLock(_Lock):
    _create = staticmethod(threading.RLock)


if TYPE_CHECKING or sys.version_info[:2] != (3, 14):
    from threading import Lock, RLock
else:
    Lock, RLock = _Lock, _RLock


class Doorbell:
    """Wakes one waiting thread. Not a `SimpleQueue`, whose `get` can block for ever if its timeout is very short."""

    def __init__(self) -> None:
        self._silent = Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been rung already
            self._silent.release()

    def wait(self, seconds: float) -> bool:
        """Whether it has been rung since the last wait, after blocking for that long at most."""
        return self._silent.acquire(timeout=seconds)
