"""all_reduce, reduce and reduce_scatter of nested values."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.integers import check_dim
from .._base.schema import read_json
from .._lanes.lane import LEAVES_RECORDED
from .._lanes.watch import Watch
from .._layouts import placements
from .._layouts.placements import Shard
from .._values import arrays, tensors
from .._values.nest import Nest
from . import reducing
from .arithmetic import Number, check_number, fold_numbers, result_dtype
from .link import Link
from .opening import Opening
from .operation import Operation

# A member's numbers, and which of its tensors require grad.
_Note = tuple[list[bool | int | float | tuple[float, float]], list[int]]
_to_json = json.JSONEncoder(default=lambda z: [z.real, z.imag]).encode


class _Reduction(Operation):
    """Holds a value as tensors to reduce between members, and numbers to hand to all of them."""

    is_differentiable = True

    def __init__(self, value: Any, op: str, deterministic: bool) -> None:
        self.deterministic = deterministic
        self.op = op
        self._nest = Nest(value)
        self._leaves = self._nest.each(self._read)
        self._tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        numbers = [leaf for leaf in self._leaves if not isinstance(leaf, torch.Tensor)]
        self.inputs = [
            original if isinstance(original, torch.Tensor) and tensors.is_tracked(original) else leaf
            for original, leaf in zip(self._nest.leaves, self._leaves, strict=True)
            if isinstance(leaf, torch.Tensor)
        ]
        tracked = [index for index, each in enumerate(self.inputs) if each.requires_grad]
        self._note = _to_json([numbers, tracked]).encode() if numbers or tracked else b""
        outline = self._nest.outline(map(_describe, self._nest.leaves, self._leaves))
        self.terms = reducing.terms(outline, self.op, deterministic)
        self.leaves = [
            tensors.spec(leaf) if isinstance(leaf, torch.Tensor) else ("number", "", ())
            for leaf in self._leaves[:LEAVES_RECORDED]
        ]
        self.leaf_count = len(self._leaves)

    def _allocate(self, shaped_like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Make the results, and return them flat."""
        self._results = [each.new_empty(each.shape, dtype=result_dtype(each.dtype, self.op)) for each in shaped_like]
        return [tensors.flat(each) for each in self._results]

    def _hear(self, notes: Sequence[bytes]) -> None:
        heard = [read_json(note, _Note, "a member's numbers") for note in notes if note]
        self._numbers = [[complex(*n) if type(n) is list else n for n in numbers] for numbers, _ in heard]
        self.tracked = sorted({index for _, tracked in heard for index in tracked})
        self.outputs = [self._results[index] for index in self.tracked]

    def result(self) -> Any:
        results = iter(self._results)
        columns = zip(*self._numbers, strict=True)
        leaves: list[Any] = []
        for original, leaf in zip(self._nest.leaves, self._leaves, strict=True):
            if not isinstance(leaf, torch.Tensor):
                leaves.append(fold_numbers(next(columns), self.op))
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


class Reduce(_Reduction):
    """To the member at position `root`, or to all."""

    def __init__(self, value: Any, op: str, root: int | None, *, deterministic: bool) -> None:
        super().__init__(value, op, deterministic)
        self._sources = [tensors.flat(each) for each in self._tensors]
        self.root = root

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        self._receives = self.root in (None, link.me)
        results = self._allocate(self._tensors)
        notes = reducing.all_reduce(
            link, self._sources, results, self.op, note=self._note, root=self.root, deterministic=self.deterministic
        )
        self._hear(notes if self._receives else ())

    def result(self) -> Any:
        return super().result() if self._receives else None


class ReduceScatter(_Reduction):
    """Each member is sent its part of every input, and folds them. So it is always deterministic."""

    def __init__(self, value: Any, op: str, dim: Any, sizes: Any, size: int, *, deterministic: bool) -> None:
        super().__init__(value, op, deterministic)
        shard = Shard(dim, sizes)
        placements.check_count(shard, size)
        self.dim = shard.dim
        self.terms = {**self.terms, "dim": str(shard.dim), "sizes": str(shard.sizes and list(shard.sizes))}
        self._parts = [_cut(tensor, shard, size) for tensor in self._tensors]
        self._flat = [[tensors.flat(parts[member]) for parts in self._parts] for member in range(size)]

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        opening = Opening(link, [reducing.parcel_of(each) for each in self._flat], self._note)
        results = self._allocate([parts[link.me] for parts in self._parts])
        reducing.fold_parcels(link, opening, self._flat[link.me], results, self.op)
        self._hear(opening.notes)


def _cut(tensor: torch.Tensor, shard: Shard, count: int) -> Sequence[torch.Tensor]:
    """What has no dimension goes to everyone whole."""
    if tensor.ndim == 0:
        return [tensor] * count
    check_dim(shard.dim, tensor.shape)
    return tensor.split_with_sizes(placements.lengths(shard, tensor.shape[shard.dim], count), shard.dim)
