"""Deadlines, and the two callables through which everything waits.

No backend is ever handed a deadline: Gloo would close its connections, and MPI and Horovod take none.
It offers a `Ready` instead, and the layer above decides in its `Wait` how long to go on asking.
"""

from __future__ import annotations

import math
import numbers
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeAlias

Timeout: TypeAlias = float | timedelta

Ready: TypeAlias = Callable[[float], bool]
"""Blocks for about that many seconds at most, and says whether the thing awaited has happened."""

Wait: TypeAlias = Callable[[Ready], None]
"""Returns once a `Ready` has said yes, or raises the reason why it never will."""

# Longer than any job, yet safe in torch's nanosecond clocks.
FOREVER = timedelta(days=3650)


def to_seconds(timeout: Timeout) -> float:
    if isinstance(timeout, timedelta):
        seconds = timeout.total_seconds()
    elif isinstance(timeout, numbers.Real) and not isinstance(timeout, bool):
        seconds = float(timeout)
    else:
        raise TypeError(f"timeout must be seconds, a timedelta or math.inf, got {timeout!r}")
    if not seconds > 0:
        raise ValueError(f"timeout must be positive (math.inf waits for ever), got {timeout!r}")
    return seconds


def to_timedelta(seconds: float) -> timedelta:
    """For torch, to which anything under a millisecond means no limit."""
    return timedelta(seconds=min(max(seconds, 0.001), FOREVER.total_seconds()))


class Deadline:
    __slots__ = ("at", "seconds")

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self.at = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(self.at - time.monotonic(), 0.0)

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self.at


def polled(test: Callable[[], bool], *, spin: float = 0.0, longest_nap: float = 0.002) -> Ready:
    """A `Ready` for what can only be polled: it spins for `spin` seconds, then naps ever longer.

    A nap is a sixteenth of the time waited so far, which bounds both the delay added and the CPU burnt.
    """
    started = time.monotonic()

    def ready(seconds: float) -> bool:
        until = time.monotonic() + seconds
        while not test():
            now = time.monotonic()
            if now >= until:
                return False
            if now - started < spin:
                os.sched_yield()
            else:
                time.sleep(min((now - started) / 16, longest_nap))
        return True

    return ready
