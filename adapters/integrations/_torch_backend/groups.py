"""Creating and destroying the `ProcessGroup`s whose calls rankgroup takes."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ... import _thread_pool
from ..._api import current, settings
from ..._api.dispatch import free_later
from ..._api.group import Group, GroupLike
from ..._api.job import Job, ProcessGroups
from ..._api.point_to_point import free_pairs_later
from ..._api.settings import ManualLaunch
from ..._errors import BackendUnavailableError, GroupBrokenError
from ..._locks import RLock
from ..._transport.backend import Members
from ..._waiting import to_seconds, to_timedelta
from ...torch import private
from ...torch.backend import gloo_options, running_world, served_groups
from ...torch.engine import cut_connections
from ...torch.private import GroupRequest
from ...torch.store import set_timeout
from . import kernels
from .served_group import ServedGroup

T = TypeVar("T")

NAME = "rankgroup"

DEFAULT_TIMEOUT: timedelta = dist.constants.default_pg_timeout
"""What torch passes for a group if the program has given none."""

_SECONDS_TO_FINISH_CONNECTING = 0.3

_lock = RLock()
_undestroyed: dict[str, ServedGroup] = {}  # by torch's name for the group, in the order of creation
_defaults: set[ServedGroup] = set()  # those of them that `init_process_group` has made


class _Registry(ProcessGroups):
    """One job's groups. Those of `as_process_group` are registered with torch until `free` or `shutdown`."""

    def __init__(self, job: Job) -> None:
        self._groups: dict[Members, dist.ProcessGroup] = {}
        self._created: Counter[tuple[str, Members]] = Counter()
        self._connect: Callable[[], Any] = job.store.connect

    def get(self, job: Job, members: Members) -> dist.ProcessGroup:
        with _lock:
            if not dist.is_initialized():  # without a default group, dist.get_rank(group) raises
                private.set_default_group(self._group(job, job.world))
            if (dist.get_rank(), dist.get_world_size()) != (job.rank, job.size):
                raise BackendUnavailableError(
                    f"as_process_group: this process is rank {job.rank} of {job.size}, but in "
                    f"torch.distributed's world it is rank {dist.get_rank()} of {dist.get_world_size()}. "
                    "Number both alike, or leave out init_process_group."
                )
            return self._group(job, members)

    def new_label(self, kind: str, ranks: Sequence[int]) -> str:
        """torch's name for a group may differ between its members, so the groups of some ranks are numbered instead."""
        with _lock:
            self._created[key := (kind, tuple(sorted(ranks)))] += 1
            return f"{kind}{self._created[key]}"

    def drop(self, members: Members) -> None:
        with _lock:
            if members in self._groups:
                private.remove_from_world(self._groups.pop(members))

    def clear(self) -> None:
        for members in list(self._groups):
            self.drop(members)
        vars(self).pop("_store", None)

    @functools.cached_property
    def _store(self) -> Any:
        """On a connection of its own, which the program's blocking reads may hold up."""
        store = self._connect()
        set_timeout(store, DEFAULT_TIMEOUT)
        return store

    def _group(self, job: Job, members: Members) -> dist.ProcessGroup:
        """It has no Gloo, since only some members may ask for it. NCCL connects at its first call."""
        if members not in self._groups or not private.is_registered(self._groups[members]):
            name, label, nccl = job.settings.name(members), self.new_label("own", members), None
            store = dist.PrefixStore(f"groups/{name}/{label}", self._store)
            if private.has_nccl():
                own = dist.PrefixStore(f"groups/{name}/{label}/cuda", self._connect())
                nccl = private.nccl(own, members, job.rank, name, to_timedelta(job.settings.timeout))
            backend = dist.get_backend() if dist.is_initialized() else NAME
            self._groups[members] = group = private.register(store, members, job.rank, name, None, nccl, backend)
            served = _serve(job, group, members, label, "")  # it shares the order of `rg.*` calls
            served.barrier_awaits_gpu = nccl is not None
            job.await_turn[served.resolved.id] = served.callbacks.await_turn
        return self._groups[members]


def _registry_of(job: Job) -> _Registry:
    with _lock:
        if not isinstance(job.process_groups, _Registry):
            job.process_groups = _Registry(job)
        return job.process_groups


def as_process_group(group: GroupLike = None) -> Any:
    """A `torch.distributed.ProcessGroup` of these ranks in ascending order, on any backend. Only members call it.

    Beside a default group on Gloo or NCCL it is `Group.native`. Otherwise, and for the result of `recover`, rankgroup
    carries its CPU calls, and torch.distributed gets such a group of the world as its default, unless it has one.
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
    return _registry_of(job).get(job, members)


def abort(groups: Sequence[dist.ProcessGroup], *, on_cpu: bool) -> None:
    """From any thread: end the calls on their stock backends. On a GPU, what those have written is undefined.

    Without `on_cpu` Gloo is left alone, since it may never have connected.
    """
    engines = dict.fromkeys(engine for group in groups for engine in private.engines_of(group).values())
    on_gloo = [engine for engine in engines if isinstance(engine, dist.ProcessGroupGloo)]
    private.abort_together([engine for engine in engines if engine not in on_gloo and hasattr(engine, "abort")])
    for engine in on_gloo if on_cpu else ():
        cut_connections(engine)


@functools.cache
def register() -> None:
    """Make "rankgroup" a backend of torch.distributed."""
    private.register_backend(NAME, _create_group)


def _create_group(request: GroupRequest, create_stock: private.CreateGroup) -> tuple[Any, dist.Store]:
    """Have torch create the group, and take its calls. The default group starts the library, unless the program has."""
    timeout = request.options.get("timeout") or DEFAULT_TIMEOUT
    if request.ranks:
        job = current.job()
    else:
        job = current.start_for_torch(ManualLaunch(request.rank, request.size, request.store), to_seconds(timeout))
    # If the program has called `init`, its timeout takes the place of torch's default.
    is_programs = job.settings.started_by in ("rankgroup", "elastic")
    if "timeout" in settings.overrides or (is_programs and timeout == DEFAULT_TIMEOUT):
        timeout = to_timedelta(job.settings.timeout)
    backend = request.backend if _is_available(request.backend) else private.backend_string()
    may_use_gloo = job.settings.observes or (backend == "gloo" and torch.cuda.is_available())
    try:
        with gloo_options(on_loopback=job.is_on_one_host, is_lazy=not may_use_gloo):
            stock = request._replace(backend=backend, options={**request.options, "timeout": timeout})
            is_cancellable = job.settings.started_by == "elastic" and not request.options.get("device_id")
            group, store = (
                _unless_abandoned(job, lambda: create_stock(stock)) if is_cancellable else create_stock(stock)
            )
    except BaseException as error:
        if not request.ranks:
            current.release("torch", error)
        raise
    if isinstance(group, dist.ProcessGroup) and group not in served_groups:  # a group with a tag may exist already
        served = _serve_new(job, group, request.ranks or job.world)
        served.barrier_awaits_gpu = backend != request.backend and private.has_nccl()
        if not request.ranks:
            _defaults.add(served)
    return group, store


def _unless_abandoned(job: Job, create: Callable[[], T]) -> T:
    """Gloo would wait until its timeout for a member that is lost while it connects. So a helper thread waits."""
    created = _thread_pool.submit(create, long_lived=True)
    while not created.wait(0.05):
        # If it is going to succeed, that must happen before the next world starts, since it registers the group.
        if job.communicators.is_closed and not created.wait(_SECONDS_TO_FINISH_CONNECTING):
            raise GroupBrokenError("the group cannot be created, since the job's members are changing")
    return created.result()


def _is_available(backend: str) -> bool:
    """torch's own "mpi" would be another job than ours."""
    names = {each.rpartition(":")[2] for each in backend.lower().split(",")}
    if backend == "undefined":  # the accelerator's, which a host without one may lack
        return torch.accelerator.is_available()
    if names & {NAME, "mpi"} or ("nccl" in names and not private.has_nccl()):
        return False
    return all(map(dist.is_backend_available, names))


def _serve_new(job: Job, group: dist.ProcessGroup, ranks: Sequence[int]) -> ServedGroup:
    label = _registry_of(job).new_label("group", ranks)
    return _serve(job, group, ranks, label, label)


def _serve(job: Job, group: dist.ProcessGroup, ranks: Sequence[int], label: str, context: str) -> ServedGroup:
    with _lock:
        _install()
        served = ServedGroup(job, group, ranks, label, context)
        served_groups[group] = _undestroyed[group.group_name] = served
    return served


@functools.cache
def _install() -> None:
    kernels.install()
    private.wrap_method(dist.ProcessGroup, "split_group", _split)
    private.watch_destruction(_on_destroyed)


def _split(split: Callable[..., Any], parent: dist.ProcessGroup, ranks: Sequence[int], *rest: Any, **named: Any) -> Any:
    """A group that is split off one of ours is ours too."""
    served: ServedGroup | None = served_groups.get(parent)
    if served is None or served.is_destroyed:
        return split(parent, ranks, *rest, **named)
    private.list_ranks(parent, served.ranks)
    with gloo_options(on_loopback=served.job.is_on_one_host):
        group = split(parent, ranks, *rest, **named)
    if group is not None:
        in_order = ranks if ranks[group.rank()] == parent.rank() else sorted(ranks)  # as some versions have it
        child = _serve_new(served.job, group, [served.ranks[rank] for rank in in_order])
        child.barrier_awaits_gpu = served.barrier_awaits_gpu
    return group


def _on_destroyed(name: str | None) -> None:
    """Like torch's `destroy_process_group`, it waits for this rank's pending collectives, and for nothing else."""
    with _lock:
        names = [*_undestroyed] if name is None else [name] if name in _undestroyed else []
        groups = [_undestroyed.pop(each) for each in names]
        defaults = _defaults.intersection(groups)
        _defaults.difference_update(defaults)
    ends_job = bool(defaults) and current.is_last_user("torch")
    for group in groups:
        if not group.job.is_forked:
            _release(group, ends_job=ends_job)
        group.mark_destroyed()
    if any(group.job is current.joined() for group in defaults):
        current.release("torch", sys.exc_info()[1])


def _release(group: ServedGroup, *, ends_job: bool) -> None:
    job, communicators, error = group.job, group.job.communicators, sys.exc_info()[1]
    if communicators.is_closed:
        return
    if error is None and not communicators.is_in_a_call():
        group.callbacks.await_turn()
        communicators.await_calls(group.resolved.id)
    # If this rank is failing, the peers must hear of the exception, and not of a `free` that does not match their call.
    if ends_job or (error is not None and current.is_last_user("torch")):
        return
    if not group.context:
        job.await_turn.pop(group.resolved.id, None)
    communicators.observer.close([*group.histories.values()])
    for context in filter(None, map(group.context_on, {"cpu", *group.histories})):  # the empty one is that of `rg.*`
        free_later(job, group.ranks, context)
    free_pairs_later(job, group.name)


register()
