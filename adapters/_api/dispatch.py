"""The one path of every collective: check, take a place in the group's order, run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._base.errors import name_the_call, show_group
from .._base.waiting import Timeout, to_seconds
from .._gradients import node
from .._job import current
from .._job.settings import Settings
from .._lanes.work import finished
from .._operations.arguments import read_op, read_root
from .._operations.operation import Operation
from .._operations.simple import Refusal
from .group import GroupLike, ranks_of


class Arguments(NamedTuple):
    """What a task is built from, checked."""

    ranks: tuple[int, ...]
    root: int  # a position in the group
    is_root: bool
    op: str
    settings: Settings


def dispatch(
    name: str,
    build: Callable[[Arguments], Operation],
    group: GroupLike,
    timeout: Timeout | None,
    async_op: bool,
    *,
    op: object = "sum",
    root: tuple[str, Any] = ("", None),
    for_non_members: Any = None,
    opens_unchecked: bool = True,
    needs_declaration: bool = True,
) -> Any:
    """`root` is an argument's name and value. `opens_unchecked`: the opening stays under `checks=False`."""
    job = current.job()
    ranks: tuple[int, ...] | None = None
    members: tuple[int, ...] = ()
    seconds = task = None
    arguments_are_good = False
    try:
        ranks = ranks_of(group, job)
        members = job.admit(ranks, needs_declaration=needs_declaration) if ranks else ()
        seconds = None if timeout is None else to_seconds(timeout)
        checked_op = read_op(op)
        if ranks:
            position = read_root(root[1], root[0], ranks)
            arguments_are_good = True
            if job.rank in members:
                task = build(Arguments(ranks, position, ranks[position] == job.rank, checked_op, job.settings))
    except Exception as refusal:
        # The call keeps its place, or the peers would wait, and then take this rank's next call for it.
        # Unchecked, it can do so only by breaking the group: too much for what every member has got wrong alike.
        peers_open = job.settings.checks or opens_unchecked
        if ranks and job.rank in members and len(members) > 1 and (peers_open or arguments_are_good):
            notice = Refusal(refusal, peers_open=peers_open)
            job.lanes.start(members, job.call(name, ranks, seconds).describe(notice.terms, (), 0), notice)
        name_the_call(refusal, f"{name} on {show_group(ranks)}" if ranks else name)
        raise
    if task is None or ranks is None:
        return finished(for_non_members) if async_op else for_non_members
    terms = {**task.terms, root[0]: str(ranks[position])} if root[0] else task.terms
    call = job.call(name, ranks, seconds).describe(terms, task.leaves, task.leaf_count)
    return node.run(job, members, call, task, async_op=async_op)
