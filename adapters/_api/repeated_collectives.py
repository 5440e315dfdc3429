"""Running a collective by its plan. See `_communicator/repeats.py`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from .. import _process
from .._call_site import Site, site_of
from .._communicator.call import Call
from .._communicator.operation import CallContext, Operation
from .._communicator.repeats import SECONDS_TO_ATTEMPT, describe, plans
from .._transport import shm_segment
from .._transport.buffers import allocate
from .._transport.interface import CPU
from . import autograd
from .collective_plans import SEEN, UNREPEATABLE, Plan, Unplanned
from .job import Job

if TYPE_CHECKING:
    from .._transport._native import Task


def find(job: Job, arguments: tuple[Any, ...]) -> Planned | Unplanned | None:
    """`arguments` are the call's value, and then all else that its operation depends on."""
    if (described := describe(arguments)) is None:
        return None
    key, operands, addresses = described
    plan = plans.get(key)
    if type(plan) is not Plan or plan.job is not job or plan.settings is not job.settings:
        if plan is None and (operands or arguments[0] is None):
            plans.put(key, SEEN, len(key))
        return None if plan in (None, UNREPEATABLE) else Unplanned(job, key, arguments[0], operands, addresses)
    result = arguments[0] if plan.returns_value else None
    if plan.rebuild:
        allocated = [allocate(shape, dtype, CPU) for shape, dtype in plan.allocations]
        result = plan.rebuild(allocated)
        operands += allocated
        addresses += map(torch.Tensor.data_ptr, allocated)
    return Planned(key, arguments, operands, plan, shm_segment.native.Task(plan.program, addresses, operands), result)


class Planned(msgspec.Struct):
    """A call whose key has a plan."""

    key: bytes
    arguments: tuple[Any, ...]
    operands: list[torch.Tensor]
    plan: Plan
    task: Task
    result: Any  # the task fills it
    _site: Site | None = None
    _build: Any = None
    _rest: _Finishing | None = None

    def run(self, build: Callable[[tuple[Any, ...]], Operation]) -> bool:
        """Make the call on this thread, and set `result`; or return False. `build(arguments)` gives its operation."""
        plan, job = self.plan, self.plan.job
        if job.pid != _process.pid:
            return False
        if job.await_turn and (await_turn := job.await_turn.get(plan.template.group.id)):
            await_turn()
        self._build = build
        self._site = site = site_of(sys._getframe(2).f_back, or_main_thread=True)
        try:
            if not plan.queue.repeat(self, self.task.attempt, SECONDS_TO_ATTEMPT, plan.ledger, site):
                return False
            if (rest := self._rest) and (ordinary := rest.ordinary) and ordinary.grad_outputs:
                self.result = autograd.attach(job, rest.call, ordinary, self.result)
        finally:
            self._rest = None  # a reference cycle would keep the tensors alive
        return True

    @property
    def is_unfinished(self) -> bool:
        return self.task.is_unfinished

    def new_call(self) -> Call:
        return msgspec.structs.replace(self.plan.template, site=self._site, called=self.task.began)

    def rest(self) -> Operation:
        self._rest = _Finishing(self, partial(self._build, self.arguments))
        return self._rest

    def around(self, operation: Operation) -> Operation:
        """What to queue in place of the call's operation."""
        self.operands += [each.data for each in self.operands]  # the program may give a tensor other memory meanwhile
        return _Finishing(self, lambda: operation)


class _Finishing(Operation):
    """Runs the task, or waits for it. If that does not serve, the ordinary operation takes over."""

    ordinary: Operation | None = None
    call: Call

    def __init__(self, planned: Planned, build: Callable[[], Operation]) -> None:
        self._planned, self._build = planned, build
        self.task, self.may_launch = planned.task, planned.plan.may_launch

    def communicate(self, context: CallContext) -> None:
        self.call, connection, planned = context.call, context.communicator.connection, self._planned
        if connection and connection.shared_memory is planned.plan.transport:  # or the group has been freed since
            with context.watchdog.translating_errors():
                planned.plan.transport.finish(planned.task, context.watchdog.wait)
            if not planned.task.has_deviated:
                self.call.met = planned.task.met
                return
        plans.put(planned.key, SEEN, len(planned.key))
        self.ordinary = context.operation = self._build()
        self.call.describe_leaves = self.ordinary.describe_leaves
        self.ordinary.communicate(context)

    def result(self) -> Any:
        return self.ordinary.result() if self.ordinary else self._planned.result

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._planned.operands

    def received(self, result: Any) -> Iterable[object]:
        return self.ordinary.received(result) if self.ordinary else ()
