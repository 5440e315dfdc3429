"""Horovod's `ProcessSet`: the one that `Group.native` returns, and those that a program passes in."""

from __future__ import annotations

from typing import Any

import horovod.torch as hvd

from .._transport.backend import GroupInfo, Members, NativeGroup
from . import engine


class SharedProcessSet(NativeGroup):
    """Horovod allows only one set of given ranks, so communicators with the same members share it.

    Every rank creates and closes all communicators in the same order, so the number of users is the same on all.
    """

    def __init__(self, members: Members, sets: dict[Members, SharedProcessSet], existing: Any = None) -> None:
        super().__init__(hvd.add_process_set(members) if existing is None else existing)
        self._members, self._sets = members, sets
        self.users = 0 if existing is None else 1  # a set that we did not add is never removed

    def close(self) -> None:
        self.users -= 1
        if self.users == 0:
            del self._sets[self._members]
            if engine.is_running():
                hvd.remove_process_set(self._group)


def read_group(candidate: object) -> GroupInfo | None:
    if not isinstance(candidate, getattr(hvd, "ProcessSet", ())):
        return None
    process_set: hvd.ProcessSet = candidate
    alive = process_set.process_set_id is not None and engine.is_running()
    return GroupInfo(process_set.ranks or (), alive, (hvd.rank(), hvd.size()) if alive else None)
