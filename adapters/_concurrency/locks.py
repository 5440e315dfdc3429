"""Locks that a `with` statement always releases, even if a signal handler raises just as it begins.

Those of `threading` are, except on Python 3.14, which runs handlers after a built-in `__enter__` has returned but
before the block is entered (CPython's gh-148874).
"""

from __future__ import annotations

import sys
import threading
from operator import attrgetter
from typing import TYPE_CHECKING, Any

__all__ = ["Lock", "RLock"]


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
