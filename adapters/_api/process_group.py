"""`as_process_group`."""

from __future__ import annotations

import contextlib
import math
from functools import partial
from typing import Any

from .._communicator.identity import resolve
from .._communicator.work import ignore_error
from .._errors.classes import NotInitializedError
from .._operations.barrier import Free
from .._runtime import current
from .._runtime.job import Job
from ..torch.process_group import Api
from . import collectives, point_to_point
from .dispatch import InContext
from .group import Group, GroupLike


def as_process_group(group: GroupLike = None) -> Any:
    """A `torch.distributed.ProcessGroup` of these ranks in ascending order, on any backend. Only members call it.

    On torch it is `Group.native`. Elsewhere its operations are rankgroup's, and torch.distributed gets such a
    group of the world as its default, unless it has one. It lasts until `free` or `shutdown`.

        DistributedDataParallel(model, process_group=as_process_group([0, 2]))
    """
    job, checked = current.job(), Group(group)
    members = job.resolve_as_member(checked.ranks, "as_process_group")
    if job.backend.name == "torch":
        return checked.native
    if len(members) > 1:
        job.ensure_group(members, "native")
    return job.process_groups.get(
        members, Api(collectives, InContext, point_to_point.start_message, partial(_release, job))
    )


def _release(job: Job, group: InContext) -> None:
    """Free a `dist.new_group`. Like torch's `destroy_process_group`, it does not wait for the other members."""
    with contextlib.suppress(NotInitializedError):  # `shutdown` has freed it
        job.require_own_process()
        call = job.new_call("free", resolve(*group, job.rank), math.inf)
        ignore_error(job.communicators.queue_for(call).start(call, Free()))
