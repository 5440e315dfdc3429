"""The tensors of an in-place call, as contiguous memory that is safe to overwrite piece by piece."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch

from .._transport.buffers import as_bytes
from . import tensors
from .nest import Nest

_nbytes = attrgetter("nbytes")


class Targets:
    """Call `load` when the call's turn has come, write into its result, and call `write_back` if that held copies."""

    nest: Nest | None = None  # None for a lone tensor
    _copied: Sequence[int] = ()

    def __init__(self, value: Any) -> None:
        """`specs` gets an entry for each leaf: a tensor's spec, or text for a leaf that is not to be written."""
        if isinstance(value, torch.Tensor) and (tensor := tensors.checked(value)).nbytes:
            self.tensors = [tensor]
            self.specs: tuple[tensors.Spec | str, ...] = (tensors.spec(tensor),)
        else:
            self.nest = Nest(value, iterables=True)
            self.tensors, self.specs = _distinct(self.nest.map(_check))

    def load(self) -> Sequence[torch.Tensor]:
        """`tensors` itself if they can all be written directly. Otherwise a new list, with copies of those that cannot.

        Copies must not be made earlier: an async call before this one may still be writing to the tensors.
        """
        self._loaded = self.tensors
        if self.nest is None and (lone := self.tensors[0]).is_contiguous() and not (lone.is_conj() or lone.is_neg()):
            return self._loaded
        are_dense = all(map(tensors.is_dense, self.tensors))
        overlapping = _overlapping(self.tensors, map(_nbytes if are_dense else _extent, self.tensors))
        if overlapping or not are_dense:
            self._copied = [i for i, each in enumerate(self.tensors) if i in overlapping or not tensors.is_dense(each)]
            self._loaded = self.tensors.copy()
            for index in self._copied:
                self._loaded[index] = _copy(self.tensors[index])
        return self._loaded

    def writable(self) -> AbstractContextManager[object]:
        """Inference tensors can be written only in inference mode, which a worker thread does not inherit."""
        needs_mode = any(map(torch.Tensor.is_inference, self.tensors + self._loaded if self._copied else self.tensors))
        return torch.inference_mode() if needs_mode else nullcontext()

    def write_back(self) -> None:
        with self.writable():
            for index in self._copied:
                _assign(self.tensors[index].data, self._loaded[index])


def _check(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        return tensors.checked(leaf)
    if leaf is None:
        return None
    raise TypeError(
        f"a {type(leaf).__name__} cannot be changed in place, only tensors; use the form without the underscore"
    )


def _distinct(leaves: Sequence[torch.Tensor | None]) -> tuple[list[torch.Tensor], tuple[tensors.Spec | str, ...]]:
    """The tensors that have elements, with a tied one listed once; and the specs of all leaves."""
    chosen = [leaf for leaf in leaves if leaf is not None and leaf.nbytes]
    if len(set(map(torch.Tensor.data_ptr, chosen))) == len(leaves):  # the usual case
        return chosen, tuple(map(tensors.spec, chosen))
    chosen = []
    specs: list[tensors.Spec | str] = []
    by_address: dict[int, list[int]] = {}
    for leaf in leaves:
        if leaf is None or not leaf.nbytes:
            specs.append("None" if leaf is None else tensors.describe(leaf))
            continue
        same_address = by_address.setdefault(leaf.data_ptr(), [])
        if same_address and (tied := [index for index in same_address if _view(chosen[index]) == _view(leaf)]):
            specs.append(f"tied to tensor {tied[0]}")
            continue
        same_address.append(len(chosen))
        chosen.append(leaf)
        specs.append(tensors.spec(leaf))
    return chosen, tuple(specs)


def _view(tensor: torch.Tensor) -> object:
    """Equal for tensors at one address that have the same elements."""
    return tensors.spec(tensor), tensor.is_contiguous() or tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _extent(tensor: torch.Tensor) -> int:
    """The number of bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + steps) * tensor.itemsize


def _overlapping(candidates: Sequence[torch.Tensor], extents: Iterable[int]) -> set[int]:
    """The indices of those that may share memory with another. That memory would otherwise be reduced twice."""
    found: set[int] = set()
    reach, furthest = 0, -1
    spans = zip(map(torch.Tensor.data_ptr, candidates), extents, range(len(candidates)), strict=True)
    for start, size, index in sorted(spans):
        if start < reach:
            found |= {index, furthest}
        if start + size > reach:
            reach, furthest = start + size, index
    return found


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensors.is_dense(tensor) else tensors.dense(tensor)


def _assign(target: torch.Tensor, source: torch.Tensor) -> None:
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    target[once].copy_(source[once])
    repeats = 0 in target.stride() or _extent(target) < target.nbytes
    if repeats and not torch.equal(as_bytes(tensors.dense(target)), as_bytes(source)):
        raise ValueError(
            f"the elements of this {tensors.describe(target)} share memory (it is expanded or unfolded), "
            "and the result differs between them; pass a .clone(), or use the form without the underscore"
        )
