"""Noticing that a program has changed gradients between `backward` and `step`, as by clipping them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...torch.private import version_of


class _Seen(NamedTuple):
    gradient: torch.Tensor
    version: int
    checksum: torch.Tensor | None  # the version misses a write through `data`
    in_flight: torch.Tensor | None  # the real gradient, while the program has a copy


class ChangeDetector:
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
