"""Running a call as part of the autograd graph.

Backward visits nodes from the newest to the oldest, and all members must visit their calls in one order.
So the node that communicates is created when the call is made. The results are not known until `wait`, so they
belong to a second node, which only passes their gradients on to the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._communicator.call import Call
from .._communicator.streams import current_device
from .._operations.operation import Operation
from .._runtime import current
from .._runtime.job import Job
from .._transport.devices import running_module
from .._transport.interface import CPU
from . import rules


def run(job: Job, call: Call, operation: Operation, async_op: bool) -> Any:
    """Run a differentiable collective on its communicator. Returns its result, or with `async_op` its `Work`."""
    queue = job.communicators.queue_for(call)
    if not async_op:
        result = queue.run(call, operation)
        return _Node(job, call, operation).attach(operation, result) if operation.outputs else result
    node = _Node(job, call, operation)  # even if no input here requires grad, since a peer's may
    return queue.start(call, operation, lambda result: node.attach(operation, result) if operation.outputs else result)


class _Backward:
    """What the graph keeps of a call. It must refer neither to the call's tensors nor to the graph."""

    rule: rules.Rule
    gradients: Sequence[torch.Tensor] = ()

    def __init__(self, call: Call) -> None:
        self.call = call


class _Node:
    def __init__(self, job: Job, call: Call, operation: Operation) -> None:
        self._backward = _Backward(call)
        self._token: torch.Tensor | None = None
        if not torch.is_inference_mode_enabled():
            devices = (each.device for each in (*operation.inputs, *operation.outputs))
            # Autograd has a thread for each device, and keeps its order only within one.
            device = next(devices, current_device(job.topology.local_rank) if running_module() else CPU)
            anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
            save = rules.needs_inputs(operation)
            with torch.enable_grad():
                self._token = _Communicate.apply(self._backward, save, anchor, *operation.inputs)  # type: ignore[no-untyped-call]

    def attach(self, operation: Operation, result: Any) -> Any:
        """Make the operation's outputs part of the graph."""
        if self._token is None:
            return operation.finish(result)
        self._backward.rule = rules.rule_of(operation, len(self._backward.call.group.ranks))
        with torch.inference_mode(False), torch.enable_grad():
            _Collect.apply(self._backward, list(operation.outputs), self._token)  # type: ignore[no-untyped-call]
            return operation.finish(result)


class _BackwardCalls:
    """Makes the collectives of one call's backward.

    Their signatures include the forward call's number, so members whose backward passes reach different calls find out.
    """

    def __init__(self, forward: Call) -> None:
        self._job = current.job()
        self._job.require_own_process()
        self._forward = forward
        self._outputs: list[torch.Tensor] = []
        self.size, self.position = len(forward.group.ranks), forward.group.ranks.index(self._job.rank)

    def run(self, operation: Operation) -> Any:
        forward = self._forward
        name, fields = f"{forward.name} backward", (("forward", f"#{forward.number}"), *operation.fields)
        call = self._job.new_call(name, forward.group, forward.timeout, fields, operation.leaves, operation.leaf_count)
        call.site = forward.site
        result = run(self._job, call, operation, async_op=False)
        self._outputs += operation.outputs[:1]
        return result

    def zeros(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Zeros that depend on those calls' results, so that a second backward reaches them on this member too."""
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
        calls = _BackwardCalls(backward.call)
        with torch.autocast(gradients[0].device.type, enabled=False):
            found = backward.rule(calls, gradients, ctx.saved_tensors)
        for_inputs = [spec and (found[i] if i in found else calls.zeros(*spec)) for i, spec in enumerate(ctx.specs)]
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
