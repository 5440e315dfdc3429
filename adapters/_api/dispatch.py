"""The path that every collective takes: check the arguments, build the operation, and run it on its communicator."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .._call_site import Site, calling_line
from .._collectives.arguments import read_op, read_root
from .._collectives.barrier import Free, Refusal
from .._collectives.operation import Operation
from .._collectives.pass_through import PassThrough
from .._communicator.identity import ResolvedGroup, resolve
from .._communicator.trace_files import REDUCTIONS
from .._communicator.watchdog import Watchdog
from .._communicator.work import finished, ignore_error
from .._errors import NotInitializedError, name_the_call, show_group
from .._signals import reraise_if_from_handler
from .._transport.interface import EngineCall
from .._values import transforms
from .._values.scalars import read_flag
from .._waiting import Timeout, to_seconds
from . import autograd, current
from .group import GroupLike, ranks_of
from .job import Job
from .settings import Settings

_SUM = "sum"

Build: TypeAlias = Callable[[ResolvedGroup, str, int, Settings], Operation]
"""Makes the operation from the checked arguments: the group, the op, the root's position, and the job's settings."""


class InContext(NamedTuple):
    """A `group` argument that selects a communicator other than the default one for these ranks."""

    ranks: tuple[int, ...]
    context: str
    agreed: str = ""  # what the members must agree on, in place of the value's own structure, dtypes and shapes
    for_nccl: EngineCall | None = None  # the same call, if NCCL can take it as it is


def dispatch(
    name: str,
    build: Build,
    given_group: GroupLike,
    timeout: Timeout | None,
    async_op: bool,
    *,
    op: Any = _SUM,
    root: tuple[str, Any] | None = None,
    for_non_members: Any = None,
    is_in_place: bool = False,
    needs_declaration: bool = True,
    site: Site | None = None,
) -> Any:
    """Check a collective's arguments, call `build` on members, and run the operation that it returns.

    `root` is the name and the value of the argument `src` or `dst`. Non-members return `for_non_members`.
    `site` is the program's line, for a call that a worker makes on its behalf.
    """
    job = current.job()
    ranks = group = seconds = operation = for_nccl = None
    shared_arguments_ok, agreed = False, ""
    try:
        if given_group is None:
            group = job.resolve(None)
        else:
            is_scoped = type(given_group) is InContext
            ranks, context, agreed, for_nccl = given_group if is_scoped else (ranks_of(given_group, job), "", "", None)
            group = job.resolve(ranks, context, needs_declaration=needs_declaration) if ranks else None
        seconds = None if timeout is None else to_seconds(timeout)
        async_op = async_op is not False and read_flag(async_op, "async_op")
        checked_op = op if op is _SUM else read_op(op)
        root_position = read_root(root[1], root[0], group.ranks) if root and group else 0
        shared_arguments_ok = True
        if group and group.position is not None:
            operation = build(group, checked_op, root_position, job.settings)
    except Exception as error:
        reraise_if_from_handler(error)
        peers_handshake = job.settings.checks is not False or not is_in_place
        # Without a handshake, telling the peers breaks the group. Skip that for a bad op, root or timeout,
        # which every rank probably shares.
        if group and (peers_handshake or shared_arguments_ok):
            _tell_peers(job, name, group, seconds, Refusal(error, peers_handshake=peers_handshake))
        ranks = group.ranks if group else ranks
        name_the_call(error, f"{name} on {show_group(ranks)}" if ranks else name)
        raise
    if group is None or operation is None:
        return finished(for_non_members) if async_op else for_non_members
    fields = (*operation.fields, (root[0], str(group.ranks[root_position]))) if root else operation.fields
    if agreed:
        fields = (("value", agreed), *(field for field in fields if field[0] != "value"))
    if for_nccl and group.order is None and job.backend.staging_reason is None:
        operation, fields = PassThrough(for_nccl, operation), (*fields, ("contiguous", "True"))
    if job.settings.checks == "strict" and name in REDUCTIONS:
        fields += (("line", calling_line(sys._getframe())),)
    call = job.new_call(name, group, seconds, fields, operation.leaves, operation.leaf_count, site)
    call.describe_leaves = None if agreed else operation.describe_leaves
    if operation.is_differentiable:
        return autograd.run(job, call, operation, async_op)
    queue = job.communicators.queue_for(call)
    if transforms.are_active():
        with transforms.suspended():
            return queue.start(call, operation) if async_op else queue.run(call, operation)
    return queue.start(call, operation) if async_op else queue.run(call, operation)


def free_later(job: Job, ranks: tuple[int, ...], context: str) -> None:
    """Release a context's communicator after its pending calls, without waiting for the other members."""

    def give_up_if_leaving(watchdog: Watchdog) -> None:
        if job.communicators.is_leaving_alone:
            raise watchdog.withdraw("this rank has left the job")

    with contextlib.suppress(NotInitializedError):  # `shutdown` has freed it
        job.require_own_process()
        call = job.new_call("free", resolve(ranks, context, job.rank), math.inf)
        operation = Free()
        operation.inspect_wait = give_up_if_leaving
        ignore_error(job.communicators.queue_for(call).start(call, operation))


def _tell_peers(job: Job, name: str, group: ResolvedGroup, seconds: float | None, refusal: Refusal) -> None:
    """A refused call still takes its turn. Or the peers would wait, and then match this rank's next call with it."""
    if group.position is not None and len(group.ranks) > 1:
        call = job.new_call(name, group, seconds, refusal.fields)
        ignore_error(job.communicators.queue_for(call).start(call, refusal))
