"""`as_process_group`."""

from __future__ import annotations

from typing import Any

from .._job import current
from ..torch.process_group import Api
from . import collectives, point_to_point
from .group import Group, GroupLike


def as_process_group(group: GroupLike = None) -> Any:
    """A `torch.distributed.ProcessGroup` of these ranks in ascending order, on any backend. Only members call it.

    On torch it is `Group.native`. Elsewhere its operations are rankgroup's, and torch.distributed gets such a
    group of the world as its default, unless it has one. It lasts until `free` or `shutdown`.

        DistributedDataParallel(model, process_group=as_process_group([0, 2]))
    """
    job, checked = current.job(), Group(group)
    members = job.admit_member(checked.ranks, "as_process_group")
    if job.backend.name == "torch":
        return checked.native
    if len(members) > 1:
        job.make(members, "native")
    return job.process_groups.get(members, Api(collectives, point_to_point.start_message))
