"""torch `ProcessGroup`s whose operations are rankgroup's: from `as_process_group`, and as a backend of torch's."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from .._collectives.into import AllGatherInto, ReduceScatterInto
from .._communicator.identity import ResolvedGroup
from .._waiting import to_seconds
from ..torch.native_group import running_world
from ..torch.process_group import Adapter, Api, Identity
from ..torch.registry import DEFAULT_TIMEOUT, register_backend
from . import collectives, current, point_to_point, settings
from .dispatch import InContext, dispatch, free_later
from .group import Group, GroupLike
from .job import Job
from .manual_launch import ManualLaunch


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
    return job.process_groups.get(members, _API)


def _create_for_torch(request: Any) -> Adapter:
    """The "rankgroup" backend. Its default group starts the library, unless the program has."""
    if request.global_ranks_in_group:
        return _new_group(request.global_ranks_in_group, request.group_id, request.timeout)
    launch = ManualLaunch(request.group_rank, request.group_size, request.store)
    job = current.start_for_torch(launch, to_seconds(request.timeout))
    identity = job.process_groups.new_identity(job.world, request.group_id)
    return _with_timeout(
        Adapter(identity, _API, request.store, partial(_destroy_world, job, identity)), request.timeout, job
    )


def _new_group(ranks: Sequence[int], name: str, timeout: timedelta | None) -> Adapter:
    job = current.job()
    identity = job.process_groups.new_identity(ranks, name)
    store = job.process_groups.store_for(identity)
    return _with_timeout(Adapter(identity, _API, store, partial(_free, job, identity)), timeout, job)


def _with_timeout(group: Adapter, timeout: timedelta | None, job: Job) -> Adapter:
    """If the program has called `init`, its timeout takes the place of torch's default."""
    if (job.settings.started_by != "rankgroup" or timeout != DEFAULT_TIMEOUT) and "timeout" not in settings.overrides:
        group.set_timeout(timeout)
    return group


def _free(job: Job, identity: Identity) -> None:
    """Like torch's `destroy_process_group`, it does not wait for the other members."""
    if current.is_last_user("torch") and sys.exc_info()[1] is not None:
        return  # the peers must hear of the exception, and not of a `free` that does not match their call
    free_later(job, identity.ranks, identity.context)


def _destroy_world(job: Job, world: Identity) -> None:
    if current.joined() is job:
        if not current.is_last_user("torch"):
            _free(job, world)
        current.release("torch", sys.exc_info()[1])


def _all_gather_into(output: torch.Tensor, source: torch.Tensor, *, group: Any, timeout: Any, async_op: bool) -> Any:
    return dispatch("all_gather", lambda *_: AllGatherInto(output, source), group, timeout, async_op)


def _reduce_scatter_into(
    output: torch.Tensor, source: torch.Tensor, op: Any, *, group: Any, timeout: Any, async_op: bool
) -> Any:
    def build(resolved: ResolvedGroup, op: str, *_: object) -> ReduceScatterInto:
        return ReduceScatterInto(output, source, op)

    return dispatch("reduce_scatter", build, group, timeout, async_op, op=op)


_API = Api(
    collectives,
    _all_gather_into,
    _reduce_scatter_into,
    InContext,
    point_to_point.start_message,
    point_to_point.find_sender,
    _new_group,
)

register_backend(_create_for_torch)
