"""The tensors of an in-place call, as dense memory that is safe to overwrite piece by piece."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

import torch

from .._base.buffers import raw
from . import tensors
from .nest import Nest

_AS_IT_IS = nullcontext()


class Targets:
    """A tensor stands for itself in `dense` where it can; the others get copies, which `write_back` returns."""

    def __init__(self, value: Any) -> None:
        nest = Nest(value, iterables=True)
        self.tensors: list[torch.Tensor] = []
        self._by_address: dict[int, list[int]] = {}
        self._copied: set[int] = set()
        self._has_frozen = False
        self.outline = nest.outline(nest.each(self._admit))
        self.dense = self.tensors
        if len(self.tensors) > 1:
            self._copied |= _overlapping(self.tensors)
        if self._copied:
            self.dense = [_copy(each) if index in self._copied else each for index, each in enumerate(self.tensors)]
            self._has_frozen |= torch.is_inference_mode_enabled()

    def writable(self) -> AbstractContextManager[object]:
        """Tensors made in inference mode can be written only in it, and this may be another thread."""
        return torch.inference_mode() if self._has_frozen else _AS_IT_IS

    def write_back(self) -> None:
        for index in self._copied:
            with self.writable():
                _assign(self.tensors[index].data, self.dense[index])

    def _admit(self, leaf: Any) -> str:
        if leaf is None:
            return "None"
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"a {type(leaf).__name__} cannot be changed in place, only tensors; use the form without the underscore"
            )
        tensor = tensors.admitted(leaf)
        if tensor.nbytes:
            neighbours = self._by_address.setdefault(tensor.data_ptr(), [])
            for number in neighbours:
                if _view(self.tensors[number]) == _view(tensor):
                    return f"tied to tensor {number}"
            neighbours.append(len(self.tensors))
            if not tensors.is_dense(tensor):
                self._copied.add(len(self.tensors))
            self._has_frozen |= tensor.is_inference()
            self.tensors.append(tensor)
        return tensors.describe(tensor)


def _view(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensors.is_dense(tensor) else tensors.dense(tensor)


def _extent(tensor: torch.Tensor) -> int:
    """How many bytes lie from its first to its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + steps) * tensor.itemsize


def _overlapping(targets: list[torch.Tensor]) -> set[int]:
    """Those that may share memory with another, which would otherwise be reduced twice."""
    spans = sorted(zip(map(torch.Tensor.data_ptr, targets), map(_extent, targets), count()))
    found: set[int] = set()
    reach, furthest = 0, -1
    for start, size, index in spans:
        if start < reach:
            found |= {index, furthest}
        if start + size > reach:
            reach, furthest = start + size, index
    return found


def _assign(target: torch.Tensor, source: torch.Tensor) -> None:
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    target[once].copy_(source[once])
    repeats = 0 in target.stride() or _extent(target) < target.nbytes
    if repeats and not torch.equal(raw(tensors.dense(target)), raw(source)):
        raise ValueError(
            f"the elements of this {tensors.describe(target)} share memory (it is expanded or unfolded), "
            "and the result differs between them; pass a .clone(), or use the form without the underscore"
        )
