"""A running job, as one rank sees it."""

import ctypes
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from time import monotonic
from typing import Any

import torch

from .. import _cache, _process, _thread_pool
from .._call_site import Site, site_of, warn_user
from .._communicator import sigterm
from .._communicator.call import NO_LEAVES, Call, Fields, Leaves, new_signature, signatures
from .._communicator.creation import ConnectOperation
from .._communicator.ranks import CommunicatorId, ResolvedGroup, check_range, resolve
from .._communicator.recorder import Recorder, failure_folder
from .._communicator.registry import Communicators
from .._communicator.snapshot import Address
from .._communicator.status_server import StatusServer
from .._errors import InvalidGroupError, NotInitializedError, UndeclaredGroupError, show_group
from .._membership.hosts import Topology
from .._membership.store import StoreClient
from .._transport import devices
from .._transport.backend import Backend, Members
from .settings import Settings

on_start: list[Callable[[int, int], None]] = []
"""For `rankgroup run`. Each gets a new job's rank and size."""

on_watched: list[Callable[["Job"], None]] = []
"""For `rankgroup run --report`."""


class ProcessGroups:
    """The torch groups that run on a job. There are none until the torch backend puts a subclass in its place."""

    def drop(self, members: Members) -> None:
        pass

    def clear(self) -> None:
        pass


class Job:
    def __init__(
        self, backend: Backend, store: StoreClient, settings: Settings, topology: Topology, identity: str
    ) -> None:
        """`identity` is the same on all ranks, and tells their traces from those of other jobs."""
        self.identity = identity
        self.backend = backend
        self.settings = settings
        self.rank = backend.rank
        self.size = backend.size
        self.topology = topology
        self.world: Members = tuple(range(self.size))
        self._world_group = resolve(self.world, "", self.rank)
        self.declared = settings.groups if backend.fixed_groups is None else tuple(backend.fixed_groups)
        self.recovered: set[Members] = set()  # what `Group.recover` has returned, which counts as declared
        self.recovering: Members | None = None  # the group whose `recover` has begun, and has not returned
        recorder = Recorder(identity, backend.name, self.rank, settings.job_ranks or self.world)
        self.communicators = Communicators(
            backend,
            store,
            settings.name,
            recorder,
            topology.local_rank,
            shared_memory=settings.shared_memory,
            warn_after=settings.warn_after,
            # MPI and Horovod cannot close a group without all of its members.
            leaves_together=settings.started_by == "rankgroup" or backend.name not in ("torch", "single"),
        )
        self.store = store
        self.process_groups = ProcessGroups()
        # For a communicator that a `ProcessGroup` shares: waits until that has queued the calls that it holds back.
        self.await_turn: dict[CommunicatorId, Callable[[], None]] = {}
        self.is_on_one_host = False  # as far as it is known
        self.hosted_store: object = None  # on rank 0, keeps the store's server alive
        self.pid = _process.pid
        self.status_server: StatusServer | None = None
        for callback in on_start:
            callback(self.rank, self.size)

    def allow_watching(self, neighbours: Mapping[int, int]) -> None:
        """Answer `rankgroup status`, and write a trace on SIGTERM. `neighbours` are the pids of this host's ranks."""
        address = Address(self.identity, self.size, self.rank, self.pid)
        self.status_server = StatusServer(self.communicators, address, neighbours)
        self.status_server.start(
            spans_hosts=self.size > 1 and not self.is_on_one_host and self.store.holder != "program"
        )
        if failure_folder():
            sigterm.watch(self.communicators.recorder)
        for callback in on_watched:
            callback(self)

    @cached_property
    def device(self) -> torch.device:
        return devices.by_local_rank(self.topology.local_rank)

    @property
    def is_forked(self) -> bool:
        return _process.pid != self.pid

    def resolve(
        self, ranks: tuple[int, ...] | None, context: str = "", *, needs_declaration: bool = True
    ) -> ResolvedGroup:
        """Check that this process may use these ranks as a group. None means the world."""
        if _process.pid != self.pid:
            self.require_own_process()
        if ranks is None:
            return self._world_group
        check_range(ranks, self.size)
        group = resolve(ranks, context, self.rank)
        if 1 < len(ranks) < self.size:
            if needs_declaration and group.id.members not in self.recovered:
                self.require_declared(group.id.members)
            if self.backend.subgroup_warning and group.position is not None:
                warning, self.backend.subgroup_warning = self.backend.subgroup_warning, None
                warn_user(warning)
        return group

    def resolve_as_member(self, ranks: tuple[int, ...], what: str) -> Members:
        group = self.resolve(ranks)
        if group.position is None:
            raise InvalidGroupError(f"{what}: rank {self.rank} is not in {show_group(ranks)}; only members may use it")
        return group.id.members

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

    def is_static(self, members: Members) -> bool:
        return self.declared is not None and (members in self.declared or members in self.recovered)

    def new_call(
        self,
        name: str,
        group: ResolvedGroup,
        timeout: float | None = None,
        fields: Fields = (),
        leaves: Leaves = NO_LEAVES,
        site: Site | None = None,
    ) -> Call:
        """Describe a call that the program is making. Its timeout counts from now."""
        signature = signatures.get((name, group, fields)) or new_signature(name, group, fields)
        site = site or site_of(sys._getframe(2), or_main_thread=True)
        return Call(signature, fields, group, site, monotonic(), timeout or self.settings.timeout, leaves)

    def ensure_group(self, members: Members, name: str, *, for_native: bool = False) -> Any:
        """Create the group unless it exists. With `for_native`, return the backend's own object for it."""
        call = self.new_call(name, resolve(members, "", self.rank))
        call.is_numbered = False
        return self.communicators.queue_for(call).run(call, ConnectOperation(for_native=for_native))

    def close(self, failure: BaseException | None) -> None:
        if not self.is_forked:
            try:
                self.communicators.close(failure, self.settings.timeout)
            finally:
                if self.status_server:
                    self.status_server.stop()
                sigterm.unwatch(self.communicators.recorder)
                self.process_groups.clear()
                self.hosted_store = None
                _thread_pool.stop()
                _cache.clear_all()

    def outlive_interpreter(self) -> None:
        """Leak this job in a forked child, where its groups' destructors would wait for threads that do not exist."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
