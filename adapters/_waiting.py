"""Deadlines, and the two callables through which everything waits.

Backends are never given a deadline: Gloo closes its connections when one passes, and MPI and Horovod accept none.
A backend passes a `Ready` to the caller's `Wait` instead, which polls it and decides when to give up.
"""

import functools
import math
import numbers
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeAlias

Timeout: TypeAlias = float | timedelta

Ready: TypeAlias = Callable[[float], bool]
"""Blocks for at most about that many seconds, and returns whether the awaited event has happened."""

Wait: TypeAlias = Callable[[Ready], None]
"""Polls a `Ready` until it returns True. Raises if the deadline passes or a peer fails."""

DEFAULT_TIMEOUT = 600.0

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


@functools.lru_cache(16)
def to_timedelta(seconds: float) -> timedelta:
    """A timeout for torch, which reads anything under a millisecond as no limit."""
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


def polled(test: Callable[[], bool], *, spin: float = 0.0, longest_sleep: float = 0.002) -> Ready:
    """A `Ready` for an event that can only be polled. It spins for `spin` seconds, and then sleeps between polls.

    Each sleep is a sixteenth of the time waited so far, which bounds both the added delay and the CPU use.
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
                time.sleep(min((now - started) / 16, longest_sleep))
        return True

    return ready
