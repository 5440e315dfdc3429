"""What changes in a forked child."""

from __future__ import annotations

import os
import weakref
from typing import Protocol

pid = os.getpid()
"""For the path of every call. Where the kernel guards against Spectre, a system call slows the code after it."""


class _Closable(Protocol):
    def close(self) -> None: ...


_not_inherited: weakref.WeakSet[_Closable] = weakref.WeakSet()
close_in_children = _not_inherited.add


def _after_fork() -> None:
    global pid
    pid = os.getpid()
    for resource in _not_inherited:
        resource.close()


os.register_at_fork(after_in_child=_after_fork)
