"""A lone tensor that is sent or received like the one before it. See `_communicator/repeats.py`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from .._call_site import Site, site_of
from .._collectives.point_to_point import start_of_message
from .._collectives.tensors import spec
from .._communicator.call import Call, Leaves
from .._communicator.matching import PeerMatcher
from .._communicator.message_queue import MessageQueue
from .._communicator.operation import Operation
from .._communicator.repeats import SECONDS_TO_ATTEMPT, describe, plans, template_of
from .._transport.buffers import allocate
from .._transport.interface import CPU
from .._transport.shm_link import LENGTH, SharedMemoryLink
from .._values.encoding import encode
from .._values.move import ReceiveValue
from .job import Job
from .settings import Settings

if TYPE_CHECKING:
    from .._transport._native import Ledger, Link


class _Plan(msgspec.Struct):
    job: Job
    settings: Settings
    queue: MessageQueue
    matcher: PeerMatcher
    pipes: Link
    tag: int
    header: bytes  # all that comes before the tensor's bytes
    shape: torch.Size
    dtype: torch.dtype
    nbytes: int
    template: Call
    ledger: Ledger


class _RepeatedMessage(msgspec.Struct):
    job: Job
    key: bytes | None = None
    plan: _Plan | None = None
    address: int = 0
    result: Any = None
    is_unfinished: bool = False
    _site: Site | None = None
    _called: float = 0.0

    @classmethod
    def find(cls, job: Job, *arguments: object) -> Any:
        """`arguments` are all of the call's, with its value first."""
        if (described := describe(arguments)) is None:
            return cls(job)
        key, _, addresses = described
        plan = plans.get(key)
        is_current = plan is not None and plan.job is job and plan.settings is job.settings
        return cls(job, key, plan if is_current else None, addresses[0] if addresses else 0)

    def run(self) -> bool:
        """Make the call on this thread, and set `result`; or return False."""
        if (plan := self.plan) is None or plan.queue.communicator.matcher is not plan.matcher or self.job.is_forked:
            return False
        self._site, self._called = site_of(sys._getframe(2), or_main_thread=True), monotonic()
        return plan.queue.repeat(self, self._attempt, plan)

    def learn(self, queue: MessageQueue, call: Call, value: Any) -> None:
        """From a call that has sent or received that value."""
        communicator, matcher, plan = queue.communicator, queue.communicator.matcher, self.plan
        if not (self.key and isinstance(matcher, PeerMatcher) and isinstance(link := matcher.link, SharedMemoryLink)):
            return
        is_plain = isinstance(value, torch.Tensor) and value.is_cpu and not value.requires_grad
        if not (is_plain and 0 < value.nbytes <= link.buffered_bytes):
            plans.pop(self.key, None)
        elif not (plan and plan.matcher is matcher and (plan.shape, plan.dtype) == (value.shape, value.dtype)):
            assert call.envelope is not None
            job, tag, template = self.job, call.envelope.tag, template_of(call, ())
            template.leaves = Leaves.of([spec(value)])
            start, first = start_of_message(tag, encode(value, allow_pickle=False).header, value.nbytes, communicator)
            tensor = (LENGTH.pack(first) + start, value.shape, value.dtype, value.nbytes)
            ledger = communicator.ledger_for(template)
            plans.put(self.key, _Plan(job, job.settings, queue, matcher, link.pipes, tag, *tensor, template, ledger))

    def _attempt(self, plan: _Plan) -> bool:
        raise NotImplementedError

    def new_call(self) -> Call:
        assert self.plan is not None
        return msgspec.structs.replace(self.plan.template, site=self._site, called=self._called)

    def rest(self) -> Operation:
        raise NotImplementedError


class RepeatedSend(_RepeatedMessage):
    """An attempt that fails leaves nothing behind."""

    def _attempt(self, plan: _Plan) -> bool:
        return not plan.matcher.requested and plan.pipes.attempt_send(
            plan.tag, plan.header, self.address, plan.nbytes, SECONDS_TO_ATTEMPT, plan.ledger, self._site
        )


class RepeatedReceive(_RepeatedMessage):
    meanwhile: Callable[[], None] | None = None  # as for an `Operation`

    def _attempt(self, plan: _Plan) -> bool:
        self.result = tensor = allocate(plan.shape, plan.dtype, CPU)
        self.is_unfinished = True
        plan.pipes.request(plan.tag)
        if self.meanwhile:
            self.meanwhile()
        self.is_unfinished = not plan.pipes.attempt_receive(
            plan.tag, plan.header, tensor.data_ptr(), plan.nbytes, SECONDS_TO_ATTEMPT, plan.ledger, self._site
        )
        return not self.is_unfinished

    def run(self) -> bool:
        if not _RepeatedMessage.run(self):
            return False
        if self.is_unfinished:  # the message may have been another kind
            assert self.plan is not None
            self.learn(self.plan.queue, self.plan.template, self.result)
        return True

    def rest(self) -> Operation:
        assert self.plan is not None
        return ReceiveValue(self.plan.tag, allow_pickle=self.job.settings.allow_pickle)
