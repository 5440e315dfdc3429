"""A running job, as one rank sees it."""

from __future__ import annotations

import ctypes
import os
import sys
import warnings
from functools import cached_property
from typing import Any

import torch

from .._base import devices
from .._base.backend import Backend, Members
from .._base.errors import InvalidGroupError, NotInitializedError, UndeclaredGroupError, show_group
from .._base.sites import site_of
from .._base.store import Connect
from .._base.waiting import Deadline
from .._lanes.lane import Call
from .._lanes.lanes import Lanes
from .._lanes.making import Make, Native
from .._lanes.recorder import Recorder
from ..torch.registry import Registry
from .ranks import check_range
from .settings import Settings


class Job:
    def __init__(
        self, backend: Backend, connect: Connect, settings: Settings, local_rank: int, identity: str, *, joined: bool
    ) -> None:
        """`identity` is the same on all ranks. `joined`: all came through `init`, and share a store of their own."""
        self.backend = backend
        self.settings = settings
        self.rank = backend.rank
        self.size = backend.size
        self.local_rank = local_rank
        self.world: Members = tuple(range(self.size))
        self.declared = settings.groups if backend.fixed_groups is None else tuple(backend.fixed_groups)
        recorder = Recorder(identity, backend.name, self.rank, settings.job_ranks or self.world)
        self.lanes = Lanes(backend, connect, settings.name, recorder, fresh=joined)
        self.process_groups = Registry(self.rank, self.world, settings.name)
        self.hosted_store: object = None
        self._pid = os.getpid()

    @cached_property
    def device(self) -> torch.device:
        return devices.by_local_rank(self.local_rank)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def admit(self, ranks: tuple[int, ...], *, needs_declaration: bool = True) -> Members:
        """Check that a group may be used, and return its members."""
        self.require_own_process()
        if ranks is self.world:
            return ranks
        check_range(ranks, self.size)
        members = tuple(sorted(ranks))
        if 1 < len(members) < self.size:
            if needs_declaration:
                self.require_declared(members)
            if self.backend.subgroup_warning and self.rank in members:
                warning, self.backend.subgroup_warning = self.backend.subgroup_warning, None
                site = site_of(sys._getframe())
                warnings.warn_explicit(warning, UserWarning, site.file, site.line)
        return members

    def admit_member(self, ranks: tuple[int, ...], what: str) -> Members:
        members = self.admit(ranks)
        if self.rank not in members:
            raise InvalidGroupError(f"{what}: rank {self.rank} is not in {show_group(ranks)}; only members may use it")
        return members

    def require_own_process(self) -> None:
        if self.is_forked:
            raise NotInitializedError(
                f"this process is a forked child of rank {self.rank}, and cannot communicate. "
                "Make the call in the rank's own process."
            )

    def require_declared(self, members: Members) -> None:
        if self.declared is not None and members not in self.declared and members != self.world:
            listing = ", ".join(show_group(each) for each in self.declared if each != self.world) or "none"
            borrowed = self.backend.fixed_groups is not None and self.settings.groups is None
            remedy = (
                "Add it to hvd.init(process_sets=...), or pass process_sets='dynamic' there for dynamic mode."
                if borrowed
                else "Add it to init(groups=...), or leave groups out for dynamic mode."
            )
            raise UndeclaredGroupError(
                f"the group {show_group(members)} is not declared, and this job is in static mode. "
                f"Declared: {listing}. {remedy}"
            )

    def call(self, name: str, ranks: tuple[int, ...], seconds: float | None = None, *, counts: bool = True) -> Call:
        return Call(
            name, ranks, Deadline(seconds or self.settings.timeout), site_of(sys._getframe(2)), self.local_rank, counts
        )

    def native(self, members: Members) -> Any:
        """The backend's own group, made now if need be."""
        return self.lanes.run(members, self.call("native", members, counts=False), Native())

    def make(self, members: Members, name: str) -> None:
        self.lanes.run(members, self.call(name, members, counts=False), Make())

    def close(self, failure: BaseException | None) -> None:
        if not self.is_forked:
            try:
                self.lanes.close(failure, self.settings.timeout)
            finally:
                self.process_groups.clear()
                self.hosted_store = None

    def outlive_interpreter(self) -> None:
        """For a forked child, where the destructors of the parent's groups would wait for absent threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
