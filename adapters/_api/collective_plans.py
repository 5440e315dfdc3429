"""Making a plan for a collective's repetitions, from the steps that one call runs. See `_communicator/repeats.py`."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from .._collectives import tensors
from .._communicator.call import Call
from .._communicator.call_queue import CallQueue
from .._communicator.operation import CallContext, Operation
from .._communicator.repeats import plans, template_of
from .._transport.buffers import length
from .._transport.shm_steps import Step
from .._transport.shm_transport import SharedMemoryTransport
from .job import Job
from .settings import Settings

if TYPE_CHECKING:
    from .._transport._native import Ledger, Program, Span

# What `plans` has for a key without a plan. Many calls are made only once, so a plan is made from the second.
SEEN, UNREPEATABLE = "seen", "unrepeatable"

Rebuild = Callable[[list[torch.Tensor]], Any]
"""Gives a call's result, from the tensors that it has allocated."""


class Plan(msgspec.Struct):
    job: Job
    settings: Settings
    queue: CallQueue
    transport: SharedMemoryTransport
    program: Program  # its operands are the call's tensors, and then those that it allocates
    template: Call
    ledger: Ledger
    may_launch: bool
    returns_value: bool  # as a call in place does
    allocations: Sequence[tuple[torch.Size, torch.dtype]]
    rebuild: Rebuild | None


class Unplanned(msgspec.Struct):
    """A call whose key has been seen before, and has no plan yet."""

    job: Job
    key: bytes
    value: Any
    operands: list[torch.Tensor]
    addresses: list[int]

    def around(self, operation: Operation) -> Operation:
        """What to queue in place of the call's operation."""
        return _Recorded(self, operation)


class _Recorded(Operation):
    def __init__(self, unplanned: Unplanned, operation: Operation) -> None:
        self._unplanned, self._operation = unplanned, operation
        self.may_launch = operation.may_launch
        self._steps: list[Step] = []

    def communicate(self, context: CallContext) -> None:
        self._communicator, self._template = context.communicator, template_of(context.call, context.call.fields)
        transport = (connection := context.communicator.connection) and connection.shared_memory
        if not isinstance(transport, SharedMemoryTransport):
            self._operation.communicate(context)
            return
        try:
            self._transport, transport.recording = transport, []
            self._operation.communicate(context)
            self._steps = transport.recording or []
        finally:
            transport.recording = None

    def result(self) -> Any:
        result, key = self._operation.result(), self._unplanned.key
        size = 20 * len(key) + sum(256 * len(step.routes) for step in self._steps)
        plans.put(key, (self._is_repeatable() and self._plan(result)) or UNREPEATABLE, size)
        return result

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._operation.arguments()

    def received(self, result: Any) -> Iterable[object]:
        return self._operation.received(result)

    def _is_repeatable(self) -> bool:
        operation, call = self._operation, self._unplanned
        if operation.grad_outputs or (operation.is_differentiable and any(x.requires_grad for x in call.operands)):
            return False
        have_moved = [*map(torch.Tensor.data_ptr, call.operands)] != call.addresses
        return bool(self._steps) and operation.is_repeatable and call.job.settings.checks != "strict" and not have_moved

    def _plan(self, result: Any) -> Plan | None:
        job, steps, communicator, template = self._unplanned.job, self._steps, self._communicator, self._template
        returns_value = result is self._unplanned.value
        if (taken := ([], None) if returns_value or result is None else _take_apart(result)) is None:
            return None
        allocated, rebuild = taken
        try:
            program = self._transport.compile(steps, _locator([*self._unplanned.operands, *allocated]))
        except LookupError:  # the operation has made a copy of its own
            return None
        received = [part for step in steps for route in step.routes for part in route.receive]
        if allocated and length(received) != length(allocated):  # Python has filled some of the result
            return None
        queue = communicator.queues[None]
        assert isinstance(queue, CallQueue)
        to_run = (queue, self._transport, program, template, communicator.ledger_for(template), self.may_launch)
        return Plan(job, job.settings, *to_run, returns_value, [(x.shape, x.dtype) for x in allocated], rebuild)


def _take_apart(result: Any) -> tuple[list[torch.Tensor], Rebuild] | None:
    """The tensors that the call has allocated, if the result is no more than those."""
    kind, keys = type(result), [*result] if type(result) is dict else []
    leaves = [*result.values()] if kind is dict else [*result] if kind in (list, tuple) else [result]
    are_plain = all(type(x) is torch.Tensor and x.is_cpu and x.nbytes and tensors.is_dense(x) for x in leaves)
    if not are_plain or len(set(map(id, leaves))) < len(leaves) or not all(type(key) is str for key in keys):
        return None
    if kind is dict:
        return leaves, lambda allocated: dict(zip(keys, allocated, strict=True))
    return leaves, itemgetter(0) if kind is torch.Tensor else kind


def _locator(operands: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], Span]:
    """It raises `LookupError` for a tensor that is not a piece of an operand."""
    extents = sorted((each.data_ptr(), each.data_ptr() + each.nbytes, index) for index, each in enumerate(operands))
    starts = [start for start, _, _ in extents]
    furthest = [*accumulate(((end, start, index) for start, end, index in extents), max)]

    def locate(part: torch.Tensor) -> Span:
        if part.is_cpu and tensors.is_dense(part) and (before := bisect_right(starts, address := part.data_ptr())):
            end, start, index = furthest[before - 1]
            if address + part.nbytes <= end:
                return index, address - start, part.nbytes
        raise LookupError

    return locate
