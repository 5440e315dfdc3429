"""The path that every collective takes: check the arguments, build the operation, and run it on its communicator."""

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from .._arguments import read_flag
from .._call_site import Site, calling_line
from .._collectives import transforms
from .._collectives.arguments import read_op, read_root
from .._collectives.barrier import Free, Refusal
from .._communicator.call import Call, Fields
from .._communicator.creation import discard_later
from .._communicator.operation import Operation
from .._communicator.ranks import ResolvedGroup, resolve
from .._communicator.trace_files import REDUCTIONS
from .._communicator.watchdog import Watchdog
from .._communicator.work import finished, ignore_error
from .._errors import NotInitializedError, name_the_call, show_group
from .._signals import reraise_if_from_handler
from .._waiting import Timeout, to_seconds
from . import autograd, current, repeated_collectives
from .collective_plans import Unplanned
from .group import Group, GroupLike, ranks_of
from .job import Job
from .repeated_collectives import Planned

_SUM = "sum"


class CallBuilder:
    """A collective that the program is making. The constructor checks the arguments that all members share.

        with CallBuilder("all_reduce", group, timeout, async_op, op=op) as call:
            return call.run(ReduceValue(value, call.op, ...)) if call.is_member else call.skip(value)

    If the block raises before `run`, as for a bad value, the other members are told why instead of left waiting.
    """

    group: ResolvedGroup
    is_member = False
    root = 0  # as a position in the group
    _ranks: tuple[int, ...] = ()
    _seconds: float | None = None
    _fields: Fields = ()  # what the members must agree on, besides the operation's own
    _is_running = False

    def __init__(
        self,
        name: str,
        group: GroupLike | ResolvedGroup,
        timeout: Timeout | None,
        async_op: bool,
        *,
        op: object = _SUM,
        root: tuple[str, Any] | None = None,
        is_in_place: bool = False,
    ) -> None:
        """`root` is the name and the value of the argument `src` or `dst`."""
        self.job = job = current.job()
        # Only in-place calls may skip the handshake. The others need it to learn which inputs require grad.
        self.checks = not is_in_place or job.settings.checks is not False
        self._name = name
        try:
            if group is None:
                group = job.resolve(None)
            elif not isinstance(group, ResolvedGroup):
                self._ranks = ranks_of(group, job) or ()
                group = job.resolve(self._ranks) if self._ranks else None
            if group is not None:
                self.group, self._ranks = group, group.ranks
                self.is_member = group.position is not None
            if timeout is not None:
                self._seconds = to_seconds(timeout)
            self.is_async = async_op is not False and read_flag(async_op, "async_op")
            self.op = _SUM if op is _SUM else read_op(op)
            if root and self._ranks:
                self.root = read_root(root[1], root[0], self._ranks)
                self._fields = ((root[0], str(self._ranks[self.root])),)
            if job.settings.checks == "strict" and name in REDUCTIONS:
                self._fields += (("line", calling_line(sys._getframe())),)
        except Exception as error:
            # Without a handshake, telling the peers breaks the group. Skip that for a bad op, root or timeout,
            # which every rank probably shares.
            self._refuse(error, tells_peers=self.checks)
            raise

    def __enter__(self) -> "CallBuilder":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not self._is_running:
            self._refuse(error, tells_peers=True)

    @property
    def allow_pickle(self) -> bool:
        return self.job.settings.allow_pickle

    def run(self, operation: Operation, site: Site | None = None, repeat: Planned | Unplanned | None = None) -> Any:
        """The operation's result, or its `Work`. `site` is the program's line, for a call made on its behalf."""
        self._is_running = True
        job, name = self.job, self._name
        if job.await_turn and (await_turn := job.await_turn.get(self.group.id)):
            await_turn()
        fields = operation.fields + self._fields
        call = job.new_call(name, self.group, self._seconds, fields, operation.leaves, site)
        call.describe_leaves = operation.describe_leaves
        queued = repeat.around(operation) if repeat else operation
        if operation.is_differentiable:
            return autograd.run(job, call, operation, queued, self.is_async)
        queue = job.communicators.queue_for(call)
        if transforms.are_active():
            with transforms.suspended():
                return queue.start(call, queued) if self.is_async else queue.run(call, queued)
        return queue.start(call, queued) if self.is_async else queue.run(call, queued)

    def skip(self, result: Any = None) -> Any:
        """What a rank outside the group returns."""
        return finished(result) if self.is_async else result

    def _refuse(self, error: Exception, *, tells_peers: bool) -> None:
        """A refused call still takes its turn. Or the peers would wait, and match this rank's next call with it."""
        reraise_if_from_handler(error)
        if tells_peers and self.is_member and len(self._ranks) > 1:
            refusal = Refusal(error, peers_handshake=self.checks)
            call = self.job.new_call(self._name, self.group, self._seconds, refusal.fields)
            ignore_error(self.job.communicators.queue_for(call).start(call, refusal))
        name_the_call(error, f"{self._name} on {show_group(self._ranks)}" if self._ranks else self._name)


class Collective(msgspec.Struct):
    """One of the public collectives. `build(call, value, *options)` gives its operation, on a member."""

    name: str
    build: Callable[..., Operation]
    root: str = ""  # the name of that argument
    is_in_place: bool = False
    returns_input: bool = False  # to a rank outside the group

    def call(
        self,
        value: Any,
        group: GroupLike,
        timeout: Timeout | None,
        async_op: bool,
        op: object = _SUM,
        root: int | None = None,
        *options: Any,
    ) -> Any:
        ranks = group.ranks if type(group) is Group else group
        arguments = (value, self.name, ranks, timeout, op, root, options)
        repeat = repeated_collectives.find(current.job(), arguments)
        if type(repeat) is Planned and async_op is False and repeat.run(self._operation):
            return repeat.result
        with self._begin(group, timeout, async_op, op, root) as call:
            if not call.is_member:
                return call.skip(value if self.returns_input else None)
            return call.run(self.build(call, value, *options), repeat=repeat)

    def _begin(self, group: GroupLike, timeout: Timeout | None, async_op: bool, op: object, root: Any) -> CallBuilder:
        named = (self.root, root) if self.root else None
        return CallBuilder(self.name, group, timeout, async_op, op=op, root=named, is_in_place=self.is_in_place)

    def _operation(self, arguments: tuple[Any, ...]) -> Operation:
        value, _, ranks, timeout, op, root, options = arguments
        return self.build(self._begin(ranks, timeout, False, op, root), value, *options)


def free_later(job: Job, ranks: tuple[int, ...], context: str) -> None:
    """Release a context's communicator after its pending calls, without waiting for the other members."""

    def give_up_if_leaving(call: Call, watchdog: Watchdog) -> None:
        if job.communicators.is_leaving_alone:
            raise watchdog.withdraw("this rank has left the job")

    with contextlib.suppress(NotInitializedError):  # `shutdown` has freed it
        job.require_own_process()
        call = job.new_call("free", resolve(ranks, context, job.rank), math.inf)
        queue = job.communicators.queue_for(call)
        if queue.communicator.failure:
            discard_later(queue.communicator)
            return
        operation = Free()
        operation.inspect_wait = give_up_if_leaving
        ignore_error(queue.start(call, operation))
