"""The tensors of an in-place call, as dense memory that is safe to overwrite piece by piece."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from .._base.buffers import raw
from . import tensors
from .nest import Nest

_AS_IT_IS = nullcontext()


class _View(NamedTuple):
    """All that matters of a tensor. A training loop passes the same again and again."""

    address: int
    kind: str
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...] | None  # None if it is contiguous
    is_conj: bool
    is_neg: bool

    @property
    def extent(self) -> int:
        """How many bytes lie from its first to its last."""
        if self.strides is None:
            return self.shape.numel() * self.dtype.itemsize
        steps = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (1 + steps) * self.dtype.itemsize


class Targets:
    """A tensor stands for itself in `dense` where it can; the others get copies, which `write_back` returns."""

    def __init__(self, value: Any) -> None:
        nest = Nest(value, iterables=True)
        leaves = nest.each(_admit)
        descriptions, chosen, self._copied = _arrange(*map(_look_at, leaves))
        self.outline = nest.outline(descriptions)
        self.tensors = self.dense = leaves if len(chosen) == len(leaves) else [leaves[index] for index in chosen]
        if self._copied:
            self.dense = [_copy(each) if index in self._copied else each for index, each in enumerate(self.tensors)]

    def writable(self) -> AbstractContextManager[object]:
        """Tensors made in inference mode can be written only in it, and this may be another thread."""
        frozen = any(map(torch.Tensor.is_inference, self.dense + self.tensors if self._copied else self.dense))
        return torch.inference_mode() if frozen else _AS_IT_IS

    def write_back(self) -> None:
        if self._copied:
            with self.writable():
                for index in self._copied:
                    _assign(self.tensors[index].data, self.dense[index])


def _admit(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        return tensors.admitted(leaf)
    if leaf is None:
        return None
    raise TypeError(
        f"a {type(leaf).__name__} cannot be changed in place, only tensors; use the form without the underscore"
    )


def _look_at(tensor: torch.Tensor | None) -> Any:
    """The fields of a `_View`, as a plain tuple, which is quicker to make."""
    if tensor is None:
        return None
    kind, strides = "cpu" if tensor.is_cpu else tensor.device.type, None if tensor.is_contiguous() else tensor.stride()
    return tensor.data_ptr(), kind, tensor.dtype, tensor.shape, strides, tensor.is_conj(), tensor.is_neg()


@functools.lru_cache(16)
def _arrange(*leaves: Any) -> tuple[Sequence[str], Sequence[int], Set[int]]:
    """Each leaf's description; the leaves that are to be written; and which of those need a copy."""
    descriptions, chosen = [], list[int]()
    numbers: dict[_View, int] = {}
    for index, fields in enumerate(leaves):
        view = fields and _View(*fields)
        if view in numbers:
            descriptions.append(f"tied to tensor {numbers[view]}")
            continue
        descriptions.append(tensors.describe_spec(view.kind, view.dtype, view.shape) if view else "None")
        if view and view.shape.numel():
            numbers[view] = len(chosen)
            chosen.append(index)
    scattered = {number for view, number in numbers.items() if view.strides is not None or view.is_conj or view.is_neg}
    return descriptions, chosen, scattered | _overlapping(numbers)


def _overlapping(numbers: Mapping[_View, int]) -> set[int]:
    """Those that may share memory with another, which would otherwise be reduced twice."""
    found: set[int] = set()
    reach, furthest = 0, -1
    for start, size, number in sorted((view.address, view.extent, number) for view, number in numbers.items()):
        if start < reach:
            found |= {number, furthest}
        if start + size > reach:
            reach, furthest = start + size, number
    return found


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensors.is_dense(tensor) else tensors.dense(tensor)


def _assign(target: torch.Tensor, source: torch.Tensor) -> None:
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    target[once].copy_(source[once])
    repeats = 0 in target.stride() or _View(*_look_at(target)).extent < target.nbytes
    if repeats and not torch.equal(raw(tensors.dense(target)), raw(source)):
        raise ValueError(
            f"the elements of this {tensors.describe(target)} share memory (it is expanded or unfolded), "
            "and the result differs between them; pass a .clone(), or use the form without the underscore"
        )
