"""Reducing gradients while backward goes on.

As in DDP, backward returns only once its gradients are reduced, so that a program may clip them. Horovod has no such
wait, and a peer whose backward misses a parameter submits its gradient *late*, in `step`. So the wait ends early if it
is a deadlock, and is left out for a program that has late gradients and never changes any.
"""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ..._waiting import Deadline
from ...torch.private import call_after_backward, running_backward, version_of
from . import session
from .negotiation import key_of
from .operations import Allreduce, HorovodOperation, SparseAllreduce, wait_for_all
from .reduction import Reduction
from .session import ProcessSet

_LEAST_BYTES_TO_SUBMIT = 2 << 20

# A peer may wait for this rank in a call that rankgroup cannot see, such as mpi4py's. So backward waits only this long,
# until the program has shown that it changes gradients.
_SECONDS_TO_WAIT = 60.0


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
    is_sparse: bool = False  # as far as its earlier gradients have shown


class _Pending(NamedTuple):
    operation: HorovodOperation
    parameters: Sequence[torch.Tensor]
    contexts: Sequence[Any]  # of the compression; empty for a sparse gradient


class _Seen(NamedTuple):
    gradient: torch.Tensor
    version: int
    checksum: torch.Tensor | None  # the version misses a write through `data`
    in_flight: torch.Tensor | None  # the real gradient, while the program has a copy


class _ChangeDetector:
    """Notices that the program has changed gradients between `backward` and `step`, as by clipping them."""

    def __init__(self) -> None:
        self._seen: dict[torch.Tensor, _Seen] = {}  # by parameter

    def watch(self, parameter: torch.Tensor, *, exactly: bool, is_in_flight: bool) -> None:
        """`exactly` costs a pass over the gradient. One that is being reduced is replaced by a copy meanwhile."""
        if parameter in self._seen or parameter.grad is None:
            return
        in_flight = parameter.grad if is_in_flight else None
        gradient = parameter.grad = parameter.grad.clone() if is_in_flight else parameter.grad
        checksum = _checksum(gradient) if exactly else None
        self._seen[parameter] = _Seen(gradient, version_of(gradient), checksum, in_flight)

    def forget(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if (seen := self._seen.pop(parameter, None)) and seen.in_flight is not None:
                parameter.grad = seen.in_flight

    def finish(self) -> torch.Tensor | None:
        """Forget all. Returns a parameter whose gradient has changed, if there is one."""
        changed = next((parameter for parameter, seen in self._seen.items() if _has_changed(parameter, seen)), None)
        self.forget([*self._seen])
        return changed


def _has_changed(parameter: torch.Tensor, seen: _Seen) -> bool:
    gradient = parameter.grad
    if gradient is None:  # dropping it, as `model.zero_grad()` does, cannot make the ranks differ
        return False
    if gradient is not seen.gradient or version_of(gradient) > seen.version:
        return True
    return seen.checksum is not None and not torch.equal(_checksum(gradient), seen.checksum)


def _checksum(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    words = torch.int16 if values.element_size() == 2 else torch.int32
    return values.detach().resolve_conj().contiguous().view(-1).view(words).sum(dtype=words)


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
    _detector: _ChangeDetector = field(default_factory=_ChangeDetector)
    _is_first_step: bool = True
    _has_late_member: bool = False  # in one of this step's reductions that backward has waited for
    _seconds_to_wait: float = _SECONDS_TO_WAIT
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
        changed, was_late = self._detector.finish(), self._has_late_member
        given_up = self._pending[0].operation if self._pending else None
        try:
            for tracked in self._tracked.values():
                if not tracked.bucket.is_submitted:
                    self._submit(tracked.bucket, is_late=True)
        finally:
            pending = self._wait()
        for each in pending:
            self._store(each)
        self.is_finished, self._is_first_step = True, False

        if changed is not None:
            self._seconds_to_wait = math.inf
            # A parameter that no rank has used makes no difference.
            unfinished = (parameter.grad for each in pending for parameter in each.parameters)
            if was_late or any(gradient is not None and gradient.any() for gradient in unfinished):
                raise RuntimeError(
                    f"the gradient of {self._tracked[changed].name} was changed before every rank had all the "
                    "averages, so the ranks would differ. Call optimizer.synchronize() before clipping."
                )
        elif given_up and given_up.has_late_member and self._seconds_to_wait < math.inf:
            self._seconds_to_wait = 0.0

    def reset(self) -> None:
        """Forget the backward passes so far."""
        self._detector.finish()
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
            self._submit(each, is_late=False)
        if held:
            self._pending[-1].operation.start()

    def _end_backward(self) -> None:
        self._submit_held()
        if 0 < self._complete < len(self._tracked):
            missed = {tracked.bucket for tracked in self._tracked.values() if not tracked.bucket.is_submitted}
            deferred = session.require().coordinator_of(self.process_set).deferred
            deferred.update(key_of(Allreduce.kind, self._name_of(bucket.parameters)) for bucket in missed)
        call_after_backward(self._await_submitted)  # after the other optimizers have submitted too

    def _await_submitted(self) -> None:
        """An error is left for `finish` to raise."""
        deadline = Deadline(self._seconds_to_wait)
        while self._pending and self._pending[0].operation.wait_unless_deadlocked(deadline):
            reduced = self._pending.pop(0)
            self._has_late_member |= reduced.operation.has_late_member
            self._detector.forget(reduced.parameters)
            self._store(reduced)
        in_flight = {parameter for each in self._pending for parameter in each.parameters}
        is_safe = self._complete == len(self._tracked) and not (in_flight or self._has_late_member)
        for parameter, tracked in self._tracked.items():
            if tracked.bucket.is_submitted:
                exactly = self._is_first_step or not is_safe
                self._detector.watch(parameter, exactly=exactly, is_in_flight=parameter in in_flight)

    def _submit(self, bucket: _Bucket, *, is_late: bool) -> None:
        bucket.is_submitted = True
        dense: dict[torch.Tensor, torch.Tensor] = {}
        for parameter in bucket.parameters:
            gradient = self._gradient_of(parameter)
            if gradient.is_sparse and not self.sparse_as_dense:
                name = self._tracked[parameter].name
                reduction = Reduction(self.reduction.op)
                operation = SparseAllreduce.submit(name, self.process_set, gradient, reduction, is_late=is_late)
                self._pending.append(_Pending(operation, [parameter], ()))
            else:
                dense[parameter] = gradient
        if dense:
            # `data` has its own version counter, so the gradient's counts only what the program writes.
            compressed = [self.compression.compress(each.data.to_dense()) for each in dense.values()]
            tensors, contexts = zip(*compressed, strict=True)
            name = self._name_of([*dense])
            operation = Allreduce.submit(
                name, self.process_set, tensors, self.reduction, in_place=True, is_late=is_late
            )
            self._pending.append(_Pending(operation, [*dense], contexts))

    def _name_of(self, parameters: Sequence[torch.Tensor]) -> str:
        others = f" and {len(parameters) - 1} more" if len(parameters) > 1 else ""
        return self._tracked[parameters[0]].name + others

    def _gradient_of(self, parameter: torch.Tensor) -> torch.Tensor:
        tracked, gradient = self._tracked[parameter], parameter.grad
        if gradient is None:
            zeros = torch.zeros_like(parameter)
            gradient = parameter.grad = zeros.to_sparse(1) if tracked.is_sparse else zeros
        tracked.is_sparse = gradient.is_sparse
        return gradient

    def _wait(self) -> list[_Pending]:
        pending, self._pending = self._pending, []
        self._held, self._held_bytes, self._complete, self._has_late_member = [], 0, 0, False
        for tracked in self._tracked.values():
            tracked.passes = 0
            tracked.bucket.complete, tracked.bucket.is_submitted = 0, False
        wait_for_all([each.operation for each in pending])
        return pending

    def _store(self, pending: _Pending) -> None:
        results = pending.operation.wait()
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
