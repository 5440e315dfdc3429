"""Running a call as part of the autograd graph.

Backward visits nodes from the newest to the oldest, and all members must visit their calls in one order.
So the node that communicates is made with the call. The results are not known until `wait`, and hang
from a second node, which only hands their gradients down.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._base.backend import CPU, Members
from .._job import current
from .._job.job import Job
from .._lanes.lane import Call
from .._lanes.work import Sequel
from .._operations.operation import Operation
from . import rules


def run(job: Job, members: Members, call: Call, task: Operation, *, async_op: bool) -> Any:
    if not async_op:
        result = job.lanes.run(members, call, task)
        return _Node(job, members, call, task).tie(task, result) if task.outputs else result
    work = job.lanes.start(members, call, task)
    if not task.is_differentiable:
        return work
    node = _Node(job, members, call, task)  # even if nothing here requires grad: a peer's input may
    return Sequel([work], lambda result: node.tie(task, result) if task.outputs else result)


class _Backward:
    """What the graph holds of a call, so it must hold neither the call's tensors nor the graph."""

    rule: rules.Rule
    gradients: Sequence[torch.Tensor] = ()

    def __init__(self, members: Members, call: Call) -> None:
        self.members = members
        self.call = call


class _Node:
    def __init__(self, job: Job, members: Members, call: Call, task: Operation) -> None:
        self._backward = _Backward(members, call)
        self._token: torch.Tensor | None = None
        if not torch.is_inference_mode_enabled():
            devices = (each.device for each in (*task.inputs, *task.outputs))
            # Autograd has a thread for each device, and keeps its order only within one.
            device = next(devices, job.device if torch.cuda.is_initialized() else CPU)  # type: ignore[no-untyped-call]
            anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
            with torch.enable_grad():
                self._token = _Communicate.apply(self._backward, rules.needs_inputs(task), anchor, *task.inputs)  # type: ignore[no-untyped-call]

    def tie(self, task: Operation, result: Any) -> Any:
        if self._token is None:
            return task.finish(result)
        self._backward.rule = rules.rule_of(task)
        with torch.inference_mode(False), torch.enable_grad():
            _Collect.apply(self._backward, list(task.outputs), self._token)  # type: ignore[no-untyped-call]
            return task.finish(result)


class _Peers:
    """Makes the calls of one backward pass. They name the forward call, so members that reach others find out."""

    def __init__(self, members: Members, forward: Call) -> None:
        self._job = current.job()
        self._job.require_own_process()
        self._members = members
        self._forward = forward
        self._outputs: list[torch.Tensor] = []
        self.ranks, self.me = forward.ranks, forward.ranks.index(self._job.rank)

    def run(self, task: Operation) -> Any:
        job, forward = self._job, self._forward
        call = job.call(f"{forward.name} backward", forward.ranks, forward.deadline.seconds)
        call.site = forward.site
        call.describe({"forward": f"#{forward.number}", **task.terms}, task.leaves, task.leaf_count)
        result = run(job, self._members, call, task, async_op=False)
        self._outputs += task.outputs[:1]
        return result

    def zeros(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Tied to those calls, so that a second backward reaches them on this member too."""
        ties = (each.reshape(-1)[:0].real.sum().to(device) for each in self._outputs)
        return sum(ties, torch.zeros(shape, dtype=dtype, device=device)).to(dtype)


class _Communicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, save: bool, anchor: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.backward_pass = backward
        ctx.specs = [(each.shape, each.dtype, each.device) if each.requires_grad else None for each in inputs]
        if save:
            ctx.save_for_backward(*(each.clone() if each.is_inference() else each for each in inputs))
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        backward = ctx.backward_pass
        gradients, backward.gradients = backward.gradients, ()
        peers = _Peers(backward.members, backward.call)
        with torch.autocast(gradients[0].device.type, enabled=False):
            found = backward.rule(peers, gradients, ctx.saved_tensors)
        for_inputs = [spec and (found[i] if i in found else peers.zeros(*spec)) for i, spec in enumerate(ctx.specs)]
        return None, None, None, *for_inputs


class _Collect(torch.autograd.Function):
    """Gives the outputs their `grad_fn` in place, wherever in the result they are."""

    @staticmethod
    def forward(ctx: Any, backward: _Backward, outputs: list[torch.Tensor], token: torch.Tensor) -> Any:
        ctx.backward_pass, ctx.device = backward, token.device
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Some derivatives are sparse, and some are zeros without any memory.
        ctx.backward_pass.gradients = [
            each if each.data_ptr() else each.clone() for each in map(torch.Tensor.to_dense, gradients)
        ]
        return None, None, torch.empty(0, dtype=torch.float32, device=ctx.device)
