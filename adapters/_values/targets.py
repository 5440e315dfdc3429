"""The tensors of an in-place call, as flat memory that is safe to overwrite piece by piece."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from . import tensors
from .nest import Nest


class Targets:
    """A tensor stands for itself in `flat` where it can; the others get copies, which `write_back` returns."""

    def __init__(self, value: Any) -> None:
        nest = Nest(value, iterables=True)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self.outline = nest.outline(nest.each(self._admit))
        shared = _overlapping(self.tensors)
        self._copied = [
            index for index, each in enumerate(self.tensors) if index in shared or not tensors.is_dense(each)
        ]
        self.flat = [tensors.flat(each.clone() if index in shared else each) for index, each in enumerate(self.tensors)]

    def writable(self) -> AbstractContextManager[object]:
        """Tensors made in inference mode can be written only in it, and this may be another thread."""
        frozen = any(each.is_inference() for each in (*self.tensors, *self.flat))
        return torch.inference_mode() if frozen else nullcontext()

    def write_back(self) -> None:
        if self._copied:
            with self.writable():
                for index in self._copied:
                    _assign(self.tensors[index], self.flat[index])

    def _admit(self, leaf: Any) -> str:
        if leaf is None:
            return "None"
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"a {type(leaf).__name__} cannot be changed in place, only tensors; use the form without the underscore"
            )
        tensor = tensors.plain(leaf)
        if tensor.numel():
            memory = (
                tensor.data_ptr(),
                tensor.dtype,
                tensor.shape,
                tensor.stride(),
                tensor.is_conj(),
                tensor.is_neg(),
            )
            number = self._numbers.setdefault(memory, len(self.tensors))
            if number < len(self.tensors):
                return f"tied to tensor {number}"
            self.tensors.append(tensor)
        return tensors.describe(tensor)


def _extent(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _overlapping(targets: list[torch.Tensor]) -> set[int]:
    """Those that may share memory with another, which would otherwise be reduced twice."""
    spans = sorted((each.data_ptr(), _extent(each) * each.itemsize, index) for index, each in enumerate(targets))
    found: set[int] = set()
    reach, furthest = 0, -1
    for start, size, index in spans:
        if start < reach:
            found |= {index, furthest}
        if start + size > reach:
            reach, furthest = start + size, index
    return found


def _assign(target: torch.Tensor, flat: torch.Tensor) -> None:
    source = flat.view(target.shape)
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    target[once].copy_(source[once])
    repeats = 0 in target.stride() or _extent(target) < target.numel()
    if repeats and not torch.equal(tensors.raw(tensors.flat(target)), tensors.raw(flat)):
        raise ValueError(
            f"the elements of this {tensors.describe(target)} share memory (it is expanded or unfolded), "
            "and the result differs between them; pass a .clone(), or use the form without the underscore"
        )
