"""all_reduce, reduce and reduce_scatter of nested values."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._lanes.watch import Watch
from .._values import arrays, tensors
from .._values.nest import Nest
from . import reducing
from .arguments import check_dim, read_dim, read_sizes
from .arithmetic import Number, check_number, fold_numbers, result_dtype
from .link import Link
from .opening import Opening


class _Operand:
    """A value as tensors to reduce between members, and numbers to hand to all of them."""

    def __init__(self, value: Any, op: str, deterministic: bool) -> None:
        self.op = op
        self.nest = Nest(value)
        self._leaves = self.nest.each(self._read)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        numbers = [leaf for leaf in self._leaves if not isinstance(leaf, torch.Tensor)]
        self.note = json.dumps(numbers, default=lambda z: [z.real, z.imag]).encode() if numbers else b""
        outline = self.nest.outline(map(_describe, self.nest.leaves, self._leaves))
        self.terms = reducing.terms(outline, self.op, deterministic)

    def allocate(self, shaped_like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Make the results, and return them flat."""
        self._results = [each.new_empty(each.shape, dtype=result_dtype(each.dtype, self.op)) for each in shaped_like]
        return [tensors.flat(each) for each in self._results]

    def rebuild(self, notes: Sequence[bytes]) -> Any:
        results = iter(self._results)
        columns = zip(*[json.loads(note) for note in notes if note], strict=True)
        leaves: list[Any] = []
        for original, leaf in zip(self.nest.leaves, self._leaves, strict=True):
            if not isinstance(leaf, torch.Tensor):
                leaves.append(fold_numbers([complex(*n) if type(n) is list else n for n in next(columns)], self.op))
            else:
                leaves.append(
                    next(results) if isinstance(original, torch.Tensor) else arrays.like(original, next(results))
                )
        return self.nest.rebuild(leaves)

    def _read(self, leaf: Any) -> torch.Tensor | Number:
        if isinstance(leaf, torch.Tensor):
            tensor = tensors.plain(leaf)
        elif arrays.is_numpy(leaf):
            tensor = arrays.to_tensor(leaf)
        elif isinstance(leaf, int | float | complex):
            return check_number(leaf, self.op)
        else:
            raise TypeError(
                f"a {type(leaf).__name__} cannot be reduced, only tensors, arrays and numbers; try all_gather"
            )
        result_dtype(tensor.dtype, self.op)
        return tensor


def _describe(original: Any, leaf: torch.Tensor | Number) -> str:
    if not isinstance(leaf, torch.Tensor):
        return "number"
    return ("numpy " if isinstance(original, np.ndarray | np.generic) else "") + tensors.describe(leaf)


class Reduce:
    """To the member at position `root`, or to all."""

    def __init__(self, value: Any, op: str, root: int | None, *, deterministic: bool, checks: bool) -> None:
        self._operand = _Operand(value, op, deterministic)
        self._sources = [tensors.flat(each) for each in self._operand.tensors]
        self._root = root
        self._deterministic = deterministic
        self._checks = checks

    def communicate(self, watch: Watch) -> None:
        link, operand = Link(watch), self._operand
        terms = operand.terms if self._root is None else operand.terms | {"dst": str(watch.call.ranks[self._root])}
        self._receives = self._root in (None, link.me)
        self._notes = reducing.all_reduce(
            link,
            self._sources,
            operand.allocate(operand.tensors),
            operand.op,
            terms,
            note=operand.note,
            root=self._root,
            deterministic=self._deterministic,
            checks=self._checks,
        )

    def result(self) -> Any:
        return self._operand.rebuild(self._notes) if self._receives else None


class ReduceScatter:
    """Each member is sent its part of every input, and folds them. So it is always deterministic."""

    def __init__(self, value: Any, op: str, dim: Any, sizes: Any, size: int, *, deterministic: bool) -> None:
        self._operand = _Operand(value, op, deterministic)
        dim, sizes = read_dim(dim), None if sizes is None else read_sizes(sizes, size)
        self._terms = self._operand.terms | {"dim": str(dim), "sizes": str(sizes)}
        self._parts = [_cut(tensor, dim, sizes, size) for tensor in self._operand.tensors]
        self._flat = [[tensors.flat(parts[member]) for parts in self._parts] for member in range(size)]

    def communicate(self, watch: Watch) -> None:
        link, operand = Link(watch), self._operand
        opening = Opening(link, self._terms, [reducing.parcel_of(each) for each in self._flat], operand.note)
        results = operand.allocate([parts[link.me] for parts in self._parts])
        reducing.fold_parcels(link, opening, self._flat[link.me], results, operand.op)
        self._notes = opening.notes

    def result(self) -> Any:
        return self._operand.rebuild(self._notes)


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
