"""Making the torch `ProcessGroup`s whose operations are rankgroup's."""

import hashlib
import operator
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist

from ..._api import current, settings
from ..._api.dispatch import free_later
from ..._api.group import Group, GroupLike
from ..._api.job import Job, ProcessGroups
from ..._api.settings import ManualLaunch
from ..._communicator.ranks import resolve
from ..._errors import BackendUnavailableError
from ..._locks import RLock
from ..._transport.backend import Members
from ..._waiting import to_seconds
from ...torch import private
from ...torch.backend import running_world
from ...torch.store import set_timeout
from .adapter import NAME, Adapter, Identity

DEFAULT_TIMEOUT: timedelta = dist.constants.default_pg_timeout
"""What torch passes for a group if the program has given none."""

_lock = RLock()


class _Registry(ProcessGroups):
    """One job's `Adapter`s. Those of `as_process_group` are registered with torch until `free` or `shutdown`."""

    def __init__(self, job: Job) -> None:
        self._rank, self._world, self._name = job.rank, job.world, job.settings.name
        self._connect: Callable[[], Any] = job.store.connect
        self._adapters: dict[Members, Adapter] = {}
        self._created: Counter[Members] = Counter()

    def get(self, members: Members) -> Adapter:
        with _lock:
            if not dist.is_initialized():  # without a default group, dist.get_rank(group) raises
                private.set_default_group(self._adapter(self._world))
            if (dist.get_rank(), dist.get_world_size()) != (self._rank, len(self._world)):
                raise BackendUnavailableError(
                    f"as_process_group: this process is rank {self._rank} of {len(self._world)}, but in "
                    f"torch.distributed's world it is rank {dist.get_rank()} of {dist.get_world_size()}. "
                    "Number both alike, or leave out init_process_group."
                )
            return self._adapter(members)

    def new_identity(self, ranks: Sequence[int], name: str) -> Identity:
        """For a group that torch creates. Its name may differ between members, so the groups are numbered instead."""
        ranks = tuple(map(operator.index, ranks))  # they may be NumPy's
        with _lock:
            self._created[members := tuple(sorted(ranks))] += 1
            context = f"group{self._created[members]}"
        # A pair of ranks may be in groups with different members, so its context has to name those too.
        for_messages = f"{context}-of-{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
        return Identity(ranks, self._rank, name, context, for_messages)

    def store_for(self, identity: Identity) -> dist.Store:
        return dist.PrefixStore(f"groups/{self._name(tuple(sorted(identity.ranks)))}/{identity.context}", self._store)

    def drop(self, members: Members) -> None:
        with _lock:
            if members in self._adapters:
                private.remove_from_world(self._adapters.pop(members))

    def clear(self) -> None:
        for members in list(self._adapters):
            self.drop(members)
        vars(self).pop("_store", None)

    @cached_property
    def _store(self) -> Any:
        """On a connection of its own, which the program's blocking reads may hold up."""
        store = self._connect()
        set_timeout(store, DEFAULT_TIMEOUT)
        return store

    def _adapter(self, members: Members) -> Adapter:
        if members not in self._adapters or not private.is_registered(self._adapters[members]):
            name = private.unused_name(self._name(members))
            identity = Identity(members, self._rank, name, "", self._name(members))
            self._adapters[members] = Adapter(identity, _new_group, store := self.store_for(identity), None)
            backend = dist.get_backend() if dist.is_initialized() else NAME  # torch's own checks go by this name
            private.add_to_world(self._adapters[members], store, members, name, backend)
        return self._adapters[members]


def _registry_of(job: Job) -> _Registry:
    with _lock:
        if not isinstance(job.process_groups, _Registry):
            job.process_groups = _Registry(job)
        return job.process_groups


def as_process_group(group: GroupLike = None) -> Any:
    """A `torch.distributed.ProcessGroup` of these ranks in ascending order, on any backend. Only members call it.

    Beside a default group on Gloo or NCCL it is `Group.native`. Otherwise, and for the result of `recover`, its
    operations are rankgroup's, and torch.distributed gets such a group of the world as its default, unless it has one.
    It lasts until `free` or `shutdown`.

        DistributedDataParallel(model, process_group=as_process_group([0, 2]))
    """
    job, checked = current.job(), Group(group)
    members = job.resolve_as_member(checked.ranks, "as_process_group")
    # Gloo's own groups are neither checked nor released when a rank is lost, and DDP on them would wait.
    if job.backend.name == "torch" and running_world() is not None and members not in job.recovered:
        return checked.native
    if len(members) > 1:
        job.ensure_group(members, "native")
    return _registry_of(job).get(members)


def _create_for_torch(request: Any) -> Adapter:
    """The "rankgroup" backend. Its default group starts the library, unless the program has."""
    if request.global_ranks_in_group:
        return _new_group(request.global_ranks_in_group, request.group_id, request.timeout)
    launch = ManualLaunch(request.group_rank, request.group_size, request.store)
    job = current.start_for_torch(launch, to_seconds(request.timeout))
    identity = _registry_of(job).new_identity(job.world, request.group_id)
    return _with_timeout(
        Adapter(identity, _new_group, request.store, partial(_destroy_world, job, identity)), request.timeout, job
    )


def _new_group(ranks: Sequence[int], name: str, timeout: timedelta | None) -> Adapter:
    job = current.job()
    identity = _registry_of(job).new_identity(ranks, name)
    store = _registry_of(job).store_for(identity)
    return _with_timeout(Adapter(identity, _new_group, store, partial(_free, job, identity)), timeout, job)


def _with_timeout(group: Adapter, timeout: timedelta | None, job: Job) -> Adapter:
    """If the program has called `init`, its timeout takes the place of torch's default."""
    if (job.settings.started_by != "rankgroup" or timeout != DEFAULT_TIMEOUT) and "timeout" not in settings.overrides:
        group.set_timeout(timeout)
    return group


def _free(job: Job, identity: Identity) -> None:
    """Like torch's `destroy_process_group`, it waits for this rank's pending collectives, and for nothing else."""
    if current.is_last_user("torch") and sys.exc_info()[1] is not None:
        return  # the peers must hear of the exception, and not of a `free` that does not match their call
    _await_collectives(job, identity)
    free_later(job, identity.ranks, identity.context)


def _await_collectives(job: Job, identity: Identity) -> None:
    if sys.exc_info()[1] is None and not (job.is_forked or job.communicators.is_in_a_call()):
        job.communicators.await_calls(resolve(identity.ranks, identity.context, job.rank).id)


def _destroy_world(job: Job, world: Identity) -> None:
    if current.joined() is job:
        if current.is_last_user("torch"):
            _await_collectives(job, world)
        else:
            _free(job, world)
        current.release("torch", sys.exc_info()[1])


dist.Backend.register_backend(
    NAME, lambda request, _: _create_for_torch(request), extended_api=True, devices=["cpu", "cuda"]
)
