"""This process: what changes in a forked child, and which other processes it can see."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import Protocol

from .signals import reraise_if_from_handler

pid = os.getpid()
"""For the path of every call. Where the kernel guards against Spectre, a system call slows the code after it."""


class _Closable(Protocol):
    def close(self) -> None: ...


_not_inherited: weakref.WeakSet[_Closable] = weakref.WeakSet()
close_in_children = _not_inherited.add


def namespace() -> str | None:
    """Equal between processes that can see each other by their pids. None if /proc cannot tell."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):  # or else it is another namespace's /proc
            return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError as error:
        reraise_if_from_handler(error)
    return None


def has_ended(other: int) -> bool:
    """For a pid of this namespace. It may wrongly say no, but never yes."""
    import psutil

    try:
        os.kill(other, 0)
        return bool(psutil.Process(other).status() == psutil.STATUS_ZOMBIE)
    except (PermissionError, psutil.Error):  # /proc may hide another user's process
        return False
    except ProcessLookupError:
        return True


def _after_fork() -> None:
    global pid
    pid = os.getpid()
    for resource in _not_inherited:
        resource.close()


os.register_at_fork(after_in_child=_after_fork)
