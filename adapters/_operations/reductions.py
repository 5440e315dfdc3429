"""all_reduce, reduce and reduce_scatter of nested values."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.schema import read_json
from .._lanes.lane import LEAVES_RECORDED
from .._lanes.watch import Watch
from .._values import arrays, tensors
from .._values.nest import Nest
from . import reducing
from .arguments import check_dim, read_dim, read_sizes
from .arithmetic import Number, check_number, fold_numbers, result_dtype
from .link import Link
from .opening import Opening
from .operation import Operation


class _Reduction(Operation):
    """Holds a value as tensors to reduce between members, and numbers to hand to all of them."""

    def __init__(self, value: Any, op: str, deterministic: bool) -> None:
        self._op = op
        self._nest = Nest(value)
        self._leaves = self._nest.each(self._read)
        self._tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        numbers = [leaf for leaf in self._leaves if not isinstance(leaf, torch.Tensor)]
        self._note = json.dumps(numbers, default=lambda z: [z.real, z.imag]).encode() if numbers else b""
        outline = self._nest.outline(map(_describe, self._nest.leaves, self._leaves))
        self.terms = reducing.terms(outline, self._op, deterministic)
        self.leaves = [
            tensors.spec(leaf) if isinstance(leaf, torch.Tensor) else ("number", "", ())
            for leaf in self._leaves[:LEAVES_RECORDED]
        ]
        self.leaf_count = len(self._leaves)
        self._notes: Sequence[bytes] = ()

    def _allocate(self, shaped_like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Make the results, and return them flat."""
        self._results = [each.new_empty(each.shape, dtype=result_dtype(each.dtype, self._op)) for each in shaped_like]
        return [tensors.flat(each) for each in self._results]

    def result(self) -> Any:
        results = iter(self._results)
        columns = zip(*[_read_numbers(note) for note in self._notes if note], strict=True)
        leaves: list[Any] = []
        for original, leaf in zip(self._nest.leaves, self._leaves, strict=True):
            if not isinstance(leaf, torch.Tensor):
                leaves.append(fold_numbers(next(columns), self._op))
            else:
                leaves.append(
                    next(results) if isinstance(original, torch.Tensor) else arrays.like(original, next(results))
                )
        return self._nest.rebuild(leaves)

    def _read(self, leaf: Any) -> torch.Tensor | Number:
        if isinstance(leaf, torch.Tensor):
            tensor = tensors.plain(leaf)
        elif arrays.is_numpy(leaf):
            tensor = arrays.to_tensor(leaf)
        elif isinstance(leaf, int | float | complex):
            return check_number(leaf, self._op)
        else:
            raise TypeError(
                f"a {type(leaf).__name__} cannot be reduced, only tensors, arrays and numbers; try all_gather"
            )
        result_dtype(tensor.dtype, self._op)
        return tensor


def _read_numbers(note: bytes) -> list[Number]:
    numbers = read_json(note, list[bool | int | float | tuple[float, float]], "a member's numbers")
    return [complex(*number) if type(number) is list else number for number in numbers]


def _describe(original: Any, leaf: torch.Tensor | Number) -> str:
    if not isinstance(leaf, torch.Tensor):
        return "number"
    return ("numpy " if isinstance(original, np.ndarray | np.generic) else "") + tensors.describe(leaf)


class Reduce(_Reduction):
    """To the member at position `root`, or to all."""

    def __init__(self, value: Any, op: str, root: int | None, *, deterministic: bool, checks: bool) -> None:
        super().__init__(value, op, deterministic)
        self._sources = [tensors.flat(each) for each in self._tensors]
        self._root = root
        self._deterministic = deterministic
        self._checks = checks

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        self._receives = self._root in (None, link.me)
        self._notes = reducing.all_reduce(
            link,
            self._sources,
            self._allocate(self._tensors),
            self._op,
            note=self._note,
            root=self._root,
            deterministic=self._deterministic,
            checks=self._checks,
        )

    def result(self) -> Any:
        return super().result() if self._receives else None


class ReduceScatter(_Reduction):
    """Each member is sent its part of every input, and folds them. So it is always deterministic."""

    def __init__(self, value: Any, op: str, dim: Any, sizes: Any, size: int, *, deterministic: bool) -> None:
        super().__init__(value, op, deterministic)
        dim, sizes = read_dim(dim), None if sizes is None else read_sizes(sizes, size)
        self.terms = {**self.terms, "dim": str(dim), "sizes": str(sizes)}
        self._parts = [_cut(tensor, dim, sizes, size) for tensor in self._tensors]
        self._flat = [[tensors.flat(parts[member]) for parts in self._parts] for member in range(size)]

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        opening = Opening(link, [reducing.parcel_of(each) for each in self._flat], self._note)
        results = self._allocate([parts[link.me] for parts in self._parts])
        reducing.fold_parcels(link, opening, self._flat[link.me], results, self._op)
        self._notes = opening.notes


def _cut(tensor: torch.Tensor, dim: int, sizes: list[int] | None, count: int) -> Sequence[torch.Tensor]:
    """As `torch.chunk`, then empty parts. What has no dimension goes to everyone whole."""
    if tensor.ndim == 0:
        return [tensor] * count
    check_dim(dim, tensor.shape)
    extent = tensor.shape[dim]
    if sizes is None:
        step = -(-extent // count)
        sizes = [max(min(step, extent - member * step), 0) for member in range(count)]
    elif sum(sizes) != extent:
        raise ValueError(f"sizes {sizes} add up to {sum(sizes)}, but dim {dim} of {list(tensor.shape)} has {extent}")
    return tensor.split_with_sizes(sizes, dim)
