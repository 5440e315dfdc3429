"""torch's `ProcessGroup`: the one that `Group.native` returns, and those that a program passes in."""

from __future__ import annotations

import ctypes
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._transport.backend import GroupInfo, GroupSpec, NativeGroup
from . import closing, private
from .group_store import GroupStore


def has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def running_world() -> dist.ProcessGroup | None:
    """torch's default group, unless there is none or its operations are rankgroup's."""
    world = dist.group.WORLD if has_default_group() else None
    return None if getattr(world, "is_rankgroups", False) else world


class WorldGroup(NativeGroup):
    def get(self) -> Any:
        return dist.group.WORLD

    def abort(self, *, has_lost_a_member: bool) -> None:
        """The default group cannot be replaced, so it is left alone for as long as it may work."""
        if has_lost_a_member and (world := running_world()) is not None:
            closing.cut_connections(world)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(world))  # so that its destructor cannot hold up the exit


class TorchNativeGroup(NativeGroup):
    """It has its own Gloo context, since our async calls would interleave with the program's calls on a shared one."""

    def __init__(self, store: GroupStore, spec: GroupSpec, rank: int, gloo: private.Engine, timeout: timedelta) -> None:
        super().__init__()
        self._store, self._gloo, self._timeout = store, gloo, timeout
        self._identity = (spec.members, rank, spec.name)
        self._registrations = 0
        self._is_aborted = False

    def get(self) -> Any:
        # Register it only when asked: each registered group changes the names that torch gives the program's own.
        if self._group is None or not private.is_registered(self._group):
            self._registrations += 1  # NCCL must not find the keys of an earlier registration
            prefix, nccl = f"registered{self._registrations}", None
            if private.has_nccl():
                nccl = private.nccl(self._store.dedicated(f"{prefix}/cuda"), *self._identity, self._timeout)
            self._group = private.register(self._store.shared(prefix), *self._identity, self._timeout, self._gloo, nccl)
        return self._group

    def abort(self, *, has_lost_a_member: bool) -> None:
        self._is_aborted = True
        closing.cut_connections(self._gloo)

    def close(self) -> None:
        if self._group is not None:
            private.unregister(self._group)
        engines = [self._group, self._gloo]
        del self._group, self._gloo, self._store
        if self._is_aborted:
            closing.destroy(engines)


def read_group(candidate: object) -> GroupInfo | None:
    if type(candidate) is int and candidate == dist.GroupMember.NON_GROUP_MEMBER:
        return GroupInfo(None, alive=True)
    if not isinstance(candidate, dist.ProcessGroup):
        return None
    if not private.is_registered(candidate):
        return GroupInfo((), alive=False)
    world = (dist.get_rank(), dist.get_world_size())
    return GroupInfo(dist.get_process_group_ranks(candidate), alive=True, world=world)
