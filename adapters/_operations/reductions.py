"""all_reduce, reduce and reduce_scatter of nested values."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.buffers import blank
from .._base.integers import check_dim
from .._base.schema import read_json
from .._lanes.lane import LeafSpec
from .._lanes.watch import Watch
from .._layouts import placements
from .._layouts.placements import Shard
from .._values import arrays, tensors
from .._values.nest import Nest
from . import reducing
from .arithmetic import Number, check_number, finished, fold_numbers, result_dtype
from .link import Link
from .operation import Operation

# A member's numbers, and which of its tensors require grad.
_Note = tuple[list[bool | int | float | tuple[float, float]], list[int]]
_to_json = json.JSONEncoder(separators=(",", ":"), default=lambda z: [z.real, z.imag]).encode
_LONGEST_NUMBER = 56


class _Reduction(Operation):
    """Holds a value as tensors to reduce between members, and numbers to hand to all of them."""

    is_differentiable = True

    def __init__(self, value: Any, op: str, deterministic: bool) -> None:
        self.op = op
        self.deterministic = deterministic
        self._nest = Nest(value)
        self._tensors: list[torch.Tensor] = []
        self._own_numbers: list[Number] = []
        self.inputs: list[torch.Tensor] = []
        self.leaves: list[LeafSpec] = []
        self.terms = reducing.terms(self._nest.outline(self._nest.each(self._admit)), op, deterministic)
        self.leaf_count = len(self.leaves)
        self._note = _write(self._own_numbers, [i for i, each in enumerate(self.inputs) if each.requires_grad])

    def result(self) -> Any:
        results, columns = iter(self._results), zip(*self._numbers, strict=True)
        leaves: list[Any] = []
        for original, (kind, _, _) in zip(self._nest.leaves, self.leaves, strict=True):
            if kind == "number":
                leaves.append(finished(fold_numbers(next(columns), self.op), self.op, self._count))
            elif isinstance(original, torch.Tensor):
                leaves.append(next(results))
            else:
                leaves.append(arrays.like(original, next(results)))
        return self._nest.rebuild(leaves)

    def _admit(self, leaf: Any) -> str:
        if type(leaf) is float or (isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)):
            self._own_numbers.append(check_number(leaf, self.op))
            self.leaves.append(("number", "", ()))
            return "number"
        is_tensor = isinstance(leaf, torch.Tensor)
        if not (is_tensor or arrays.is_numpy(leaf)):
            raise TypeError(
                f"a {type(leaf).__name__} cannot be reduced, only tensors, arrays and numbers; try all_gather"
            )
        tensor = tensors.plain(leaf) if is_tensor else arrays.to_tensor(leaf)
        result_dtype(tensor.dtype, self.op)
        self._tensors.append(tensor)
        self.inputs.append(leaf if is_tensor and tensors.is_tracked(leaf) else tensor)
        self.leaves.append(tensors.spec(tensor))
        return tensors.describe(tensor) if is_tensor else f"numpy {tensors.describe(tensor)}"

    def _allocate(self, like: Sequence[torch.Tensor]) -> None:
        self._results = [blank(each.shape, result_dtype(each.dtype, self.op), each.device) for each in like]

    def _hear(self, notes: Sequence[bytes], count: int) -> None:
        self._count = count
        self._numbers, self.tracked = _read(notes)
        self.outputs = [self._results[index] for index in self.tracked]


def _write(numbers: Sequence[Number], tracked: Sequence[int]) -> bytes:
    return _to_json([numbers, tracked]).encode() if numbers or tracked else b""


def _read(notes: Sequence[bytes]) -> tuple[list[list[Number]], list[int]]:
    """Each note's numbers, and the tensors that any tracks."""
    rows, tracked = [], set()
    for note in filter(None, notes):
        numbers, indices = read_json(note, _Note, "a member's numbers")
        rows.append([complex(*number) if type(number) is list else number for number in numbers])
        tracked.update(indices)
    return rows, sorted(tracked)


class Reduce(_Reduction):
    """To the member at position `root`, or to all."""

    def __init__(self, value: Any, op: str, root: int | None, *, deterministic: bool) -> None:
        super().__init__(value, op, deterministic)
        self._sources = [*map(tensors.dense, self._tensors)]
        self.root = root

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        self._receives = self.root in (None, link.me)
        self._allocate(self._tensors)
        # A product of ints may outgrow any room before a zero ends it.
        merges = not (self._own_numbers and (self.deterministic or self.op == "prod"))
        note = reducing.Note(self._note, self._merge if merges else None, _LONGEST_NUMBER * (self.leaf_count + 1))
        grouped = reducing.buckets(self._sources, self._results)
        notes = reducing.all_reduce(link, grouped, self.op, note=note, root=self.root, deterministic=self.deterministic)
        self._hear(notes if self._receives else (), link.size)

    def result(self) -> Any:
        return super().result() if self._receives else None

    def _merge(self, notes: Sequence[bytes]) -> bytes:
        rows, tracked = _read(notes)
        return _write([fold_numbers(column, self.op) for column in zip(*rows, strict=True)], tracked)


class ReduceScatter(_Reduction):
    """Each member is sent its part of every input, and folds them. So it is always deterministic."""

    def __init__(self, value: Any, op: str, dim: Any, sizes: Any, size: int, *, deterministic: bool) -> None:
        super().__init__(value, op, deterministic)
        shard = Shard(dim, sizes)
        placements.check_count(shard, size)
        self.dim = shard.dim
        self.terms = {**self.terms, "dim": str(shard.dim), "sizes": str(shard.sizes and list(shard.sizes))}
        parts = [_cut(tensor, shard, size) for tensor in self._tensors]
        self._shares = [[tensors.dense(each[member]) for each in parts] for member in range(size)]

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        self._allocate(self._shares[link.me])
        grouped = [reducing.buckets(share, self._results) for share in self._shares]
        self._hear(reducing.reduce_scatter(link, grouped, self.op, self._note), link.size)


def _cut(tensor: torch.Tensor, shard: Shard, count: int) -> Sequence[torch.Tensor]:
    """What has no dimension goes to everyone whole."""
    if tensor.ndim == 0:
        return [tensor] * count
    check_dim(shard.dim, tensor.shape)
    return tensor.split_with_sizes(placements.lengths(shard, tensor.shape[shard.dim], count), shard.dim)
