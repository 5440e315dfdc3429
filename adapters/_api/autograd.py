"""Running a call as part of the autograd graph.

Backward visits nodes from the newest to the oldest, and all members must visit their calls in one order.
So the node that communicates is created when the call is made. The results are not known until `wait`, so they
belong to a second node, which only passes their gradients on to the first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .._collectives import transforms
from .._communicator.call import Call
from .._communicator.operation import Operation
from .._communicator.streams import current_device
from .._transport.devices import has_held_tensors, running_module
from .._transport.interface import CPU
from .._values.nest import leaves_of
from . import autograd_rules, current
from .job import Job


def run(job: Job, call: Call, operation: Operation, queued: Operation, async_op: bool) -> Any:
    """Run a differentiable collective, as `queued`. Returns its result, or with `async_op` its `Work`."""
    queue = job.communicators.queue_for(call)
    if async_op:
        node = _Node(job, call, operation)  # even if no input here requires grad, since a peer's may
        with transforms.suspended():
            return queue.start(call, queued, partial(node.attach, operation))
    if transforms.are_active():
        with transforms.suspended():
            result = queue.run(call, queued)
    else:
        result = queue.run(call, queued)
        if not operation.grad_outputs:
            return result
    return attach(job, call, operation, result)


def attach(job: Job, call: Call, operation: Operation, result: Any) -> Any:
    """Make the result of a synchronous call part of the graph."""
    return _Node(job, call, operation).attach(operation, result)


class _Backward:
    """What the graph keeps of a call. It must refer neither to the call's tensors nor to the graph."""

    rule: autograd_rules.Rule
    gradients: Sequence[torch.Tensor] = ()

    def __init__(self, call: Call) -> None:
        self.call = call


class _Node:
    def __init__(self, job: Job, call: Call, operation: Operation) -> None:
        self._backward = _Backward(call)
        self._token: torch.Tensor | None = None
        if not torch.is_inference_mode_enabled():
            devices = (each.device for each in (*operation.grad_inputs, *operation.grad_outputs))
            # Autograd has a thread for each device, and keeps its order only within one.
            device = next(devices, None) or _likely_device(job)
            anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
            save = autograd_rules.needs_inputs(operation)
            with torch.enable_grad():
                self._token = _Communicate.call(self._backward, save, anchor, *operation.grad_inputs)

    def attach(self, operation: Operation, result: Any) -> Any:
        """Make the operation's outputs part of the graph."""
        if operation.grad_outputs:
            result = operation.finish(result) if self._token is None else self._collect(operation, result)
        if transforms.are_active():
            # A transform takes a tensor without its wrapper for one from outside, and refuses to change it in place.
            for leaf in leaves_of(result):
                if type(leaf) is torch.Tensor and not transforms.is_wrapper(leaf):
                    transforms.become(leaf, leaf.clone())
        return result

    def _collect(self, operation: Operation, result: Any) -> Any:
        self._backward.rule = autograd_rules.rule_of(operation, len(self._backward.call.group.ranks))
        outputs = given = tuple(operation.grad_outputs)
        if transforms.are_active():
            with transforms.suspended():
                given = tuple(each.data for each in outputs)
        with torch.inference_mode(False), torch.enable_grad():
            collected = _Collect.call(self._backward, lambda: given, self._token)
            if given is not outputs:  # a transform returns wrappers, which must be wherever the outputs are
                for output, wrapper in zip(outputs, collected, strict=True):
                    transforms.become(output, wrapper)
            return operation.finish(result)


def _likely_device(job: Job) -> torch.device:
    """Where the results of a call will be, if it has no inputs to tell."""
    return own if running_module() and has_held_tensors(own := current_device(job.topology.local_rank)) else CPU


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
        call = self._job.new_call(name, forward.group, forward.timeout, fields, operation.leaves)
        call.site = forward.site
        result = run(self._job, call, operation, operation, async_op=False)
        self._outputs += operation.grad_outputs[:1]
        return result

    def zeros(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Zeros that depend on those calls' results, so that a second backward reaches them on this member too."""
        ties = (each.reshape(-1)[:0].real.sum().to(device) for each in self._outputs)
        return sum(ties, torch.zeros(shape, dtype=dtype, device=device)).to(dtype)


class _Communicate(transforms.Function):
    @staticmethod
    def forward(backward: _Backward, save: bool, anchor: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return anchor.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.backward_pass, save, _, *sent = inputs
        ctx.specs = [(each.shape, each.dtype, each.device) if each.requires_grad else None for each in sent]
        if save:
            ctx.save_for_backward(*(each.clone() if each.is_inference() else each for each in sent))

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        backward = ctx.backward_pass
        gradients, backward.gradients = backward.gradients, ()
        calls = _BackwardCalls(backward.call)
        with torch.autocast(gradients[0].device.type, enabled=False):
            found = backward.rule(calls, gradients, ctx.saved_tensors)
        for_inputs = [spec and (found[i] if i in found else calls.zeros(*spec)) for i, spec in enumerate(ctx.specs)]
        return None, None, None, *for_inputs


class _Collect(transforms.Function):
    """Gives the outputs their `grad_fn` in place, wherever in the result they are.

    A function hands them over, because torch.func takes the tensors in any container for inputs.
    """

    @staticmethod
    def forward(backward: _Backward, outputs: Callable[[], tuple[torch.Tensor, ...]], token: torch.Tensor) -> Any:
        return outputs()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.backward_pass, ctx.device = inputs[0], inputs[2].device

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.backward_pass.gradients = [*map(_in_memory, gradients)]
        return None, None, torch.empty(0, dtype=torch.float32, device=ctx.device)


def _in_memory(gradient: torch.Tensor) -> torch.Tensor:
    """Some derivatives are sparse, and some are zeros without any memory."""
    inside = transforms.unwrapped(gradient)
    if inside.layout is not torch.strided:
        return gradient.to_dense()
    return gradient if inside.data_ptr() else gradient.clone()
