"""Reducing gradients while backward goes on.

As in DDP, backward returns only once its gradients are reduced, so that a program may clip them. Horovod has no such
wait, and a peer may submit a gradient only in `step`. So the wait ends early if it would be a deadlock.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ..torch.private import call_after_backward, running_backward, version_of
from . import submitting
from .process_sets import ProcessSet
from .reduction import Reduction
from .submission import Submission, wait_for_all

_LEAST_BYTES_TO_SUBMIT = 2 << 20


@dataclass(eq=False)
class _Bucket:
    """Parameters whose gradients are submitted together, once all of them are complete."""

    parameters: list[torch.Tensor]
    complete: int = 0
    is_submitted: bool = False


@dataclass(eq=False)
class _Tracked:
    name: str
    bucket: _Bucket
    passes: int = 0  # of backward, since the last reduction
    version: int | None = None  # of its gradient, when backward last returned
    is_sparse: bool = False  # as far as its earlier gradients have shown


class _Pending(NamedTuple):
    submission: Submission
    parameters: Sequence[torch.Tensor]
    contexts: Sequence[Any]  # of the compression; empty for a sparse gradient


@dataclass(eq=False)
class GradientReducer:
    process_set: ProcessSet
    reduction: Reduction
    compression: Any
    sparse_as_dense: bool
    passes_per_step: int
    is_finished: bool = False  # whether `finish` has run since the last gradient
    _tracked: dict[torch.Tensor, _Tracked] = field(default_factory=dict)
    _pending: list[_Pending] = field(default_factory=list)
    _held: list[_Bucket] = field(default_factory=list)  # complete, but not yet submitted
    _held_bytes: int = 0
    _complete: int = 0  # how many parameters are in complete buckets
    _backward: int | None = None  # the latest pass that has produced a gradient
    _hooks: list[RemovableHandle] = field(default_factory=list)

    def __post_init__(self) -> None:
        weakref.finalize(self, _remove, self._hooks)  # so that the model can be given another optimizer

    def is_tracking(self, parameter: torch.Tensor) -> bool:
        return parameter in self._tracked

    def track(self, names: Mapping[torch.Tensor, str]) -> None:
        """Reduce these parameters' gradients together, from now on."""
        bucket, on_gradient = _Bucket(sorted(names, key=names.__getitem__)), weakref.WeakMethod(self._on_gradient)

        def hook(parameter: torch.Tensor) -> None:
            if method := on_gradient():
                method(parameter)

        for parameter, name in names.items():
            self._tracked[parameter] = _Tracked(name, bucket)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]

    @property
    def has_begun(self) -> bool:
        """Whether backward has produced gradients that have not been reduced yet."""
        return any(tracked.passes for tracked in self._tracked.values())

    def finish(self) -> None:
        """Submit what backward has not completed, since another rank may have gradients for it, and wait for all."""
        changed = self._changed_since_backward()
        try:
            for tracked in self._tracked.values():
                if not tracked.bucket.is_submitted:
                    self._submit(tracked.bucket)
        finally:
            pending = self._wait()
        for each in pending:
            self._store(each)
        self.is_finished = True
        # A parameter that no rank has used makes no difference.
        late = (parameter for each in pending for parameter in each.parameters)
        if changed and any(parameter.grad is not None and parameter.grad.any() for parameter in late):
            raise RuntimeError(
                f"the gradient of {changed} was changed before all gradients were reduced, so the ranks would differ. "
                "Their backward passes reach different parameters, so call optimizer.synchronize() before clipping."
            )

    def reset(self) -> None:
        """Forget the backward passes so far."""
        self._wait()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if parameter.grad is None:  # a custom function has returned None for it
            return
        tracked = self._tracked[parameter]
        if tracked.passes >= self.passes_per_step:
            raise AssertionError(
                f"backward has reached {tracked.name} more than {self.passes_per_step} time(s) since the last step(). "
                "To accumulate gradients, raise backward_passes_per_step."
            )
        tracked.passes += 1
        self.is_finished = False
        if (backward := running_backward()) != self._backward:
            self._backward = backward
            call_after_backward(self._end_backward)
        if tracked.passes == self.passes_per_step:
            tracked.bucket.complete += 1
            if tracked.bucket.complete == len(tracked.bucket.parameters):
                self._hold(tracked.bucket)

    def _hold(self, bucket: _Bucket) -> None:
        """Submit complete buckets a few at a time, so that they share a round and a reduction."""
        self._held.append(bucket)
        self._held_bytes += sum(parameter.nbytes for parameter in bucket.parameters)
        self._complete += len(bucket.parameters)
        if self._held_bytes >= _LEAST_BYTES_TO_SUBMIT or self._complete == len(self._tracked):
            self._submit_held()

    def _submit_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        for each in held:
            self._submit(each)
        if held:
            self._pending[-1].submission.start()

    def _end_backward(self) -> None:
        self._submit_held()
        call_after_backward(self._await_submitted)  # after the other optimizers have submitted too

    def _await_submitted(self) -> None:
        """An error is left for `finish` to raise."""
        while self._pending and self._pending[0].submission.wait_unless_deadlocked():
            self._store(self._pending.pop(0))
        for parameter, tracked in self._tracked.items():
            tracked.version = None if parameter.grad is None else version_of(parameter.grad)

    def _submit(self, bucket: _Bucket) -> None:
        bucket.is_submitted = True
        dense: dict[torch.Tensor, torch.Tensor] = {}
        for parameter in bucket.parameters:
            gradient = self._gradient_of(parameter)
            if gradient.is_sparse and not self.sparse_as_dense:
                name, reduction = self._tracked[parameter].name, Reduction(self.reduction.op)
                submission = submitting.sparse_allreduce(gradient, name, reduction, self.process_set)
                self._pending.append(_Pending(submission, [parameter], ()))
            else:
                dense[parameter] = gradient
        if dense:
            # `data` has its own version counter, so the gradient's counts only what the program writes.
            compressed = [self.compression.compress(each.data.to_dense()) for each in dense.values()]
            tensors, contexts = zip(*compressed, strict=True)
            name = self._tracked[next(iter(dense))].name + (f" and {len(dense) - 1} more" if len(dense) > 1 else "")
            submission = submitting.allreduce(tensors, name, self.reduction, self.process_set, in_place=True)
            self._pending.append(_Pending(submission, [*dense], contexts))

    def _gradient_of(self, parameter: torch.Tensor) -> torch.Tensor:
        tracked, gradient = self._tracked[parameter], parameter.grad
        if gradient is None:
            zeros = torch.zeros_like(parameter)
            gradient = parameter.grad = zeros.to_sparse(1) if tracked.is_sparse else zeros
        tracked.is_sparse = gradient.is_sparse
        return gradient

    def _wait(self) -> list[_Pending]:
        pending, self._pending = self._pending, []
        self._held, self._held_bytes, self._complete = [], 0, 0
        for tracked in self._tracked.values():
            tracked.passes, tracked.version = 0, None
            tracked.bucket.complete, tracked.bucket.is_submitted = 0, False
        wait_for_all([each.submission for each in pending])
        return pending

    def _changed_since_backward(self) -> str | None:
        """A gradient that the program has written to since backward returned."""
        for parameter, tracked in self._tracked.items():
            gradient = parameter.grad
            if tracked.version is not None and gradient is not None and version_of(gradient) > tracked.version:
                return tracked.name
        return None

    def _store(self, pending: _Pending) -> None:
        results = pending.submission.wait()
        if pending.contexts:
            results = map(self.compression.decompress, results, pending.contexts)
        for parameter, result in zip(pending.parameters, results, strict=True):
            if self._tracked[parameter].is_sparse:
                parameter.grad = result if result.is_sparse else result.to_sparse()
            elif parameter.grad is None:
                parameter.grad = result
            elif result.data_ptr() != parameter.grad.data_ptr():
                parameter.grad.data.copy_(result)


def _remove(hooks: Sequence[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
