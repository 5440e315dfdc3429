"""all_reduce, reduce and reduce_scatter of nested values.

Tensors and arrays are reduced as payload. Python numbers are sent as JSON in the handshake's metadata, together with
which tensors require grad.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._arguments import check_dim
from .._collectives import tensors, transforms
from .._collectives.arithmetic import Number, check_number, finish_number, reduce_numbers, result_dtype
from .._collectives.channel import Channel
from .._collectives.handshake import all_reduce_fingerprints
from .._collectives.plan import NUMBER, Plan, describe, plan_for
from .._collectives.reduce import Reduce, ReduceScatter
from .._collectives.reduce_algorithms import merge_texts
from .._communicator.operation import CallContext
from .._communicator.ranks import ResolvedGroup
from .._errors import read_json
from . import arrays, placements
from .nest import Nest
from .placements import Shard

# A member's numbers, with a complex one as a pair; and the indices of its tensors that require grad.
_Metadata = tuple[list[bool | int | float | tuple[float, float]], list[int]]
_to_json = json.JSONEncoder(separators=(",", ":"), default=lambda z: [z.real, z.imag]).encode
_LONGEST_NUMBER = 56  # in JSON


class _ValueReduction(Reduce):
    """What a reduction of a value adds to that of its tensors."""

    is_differentiable = True

    def communicate(self, context: CallContext) -> None:
        super().communicate(context)
        self._group_size = len(context.call.group.ranks)
        self._numbers, self.tracked = _read(self.all_metadata if self._receives else ())
        self.grad_outputs = [self._results[index] for index in self.tracked]

    def result(self) -> Any:
        if not self._receives:
            return None
        results = iter(self._results)
        columns = zip(*self._numbers, strict=True)
        leaves: list[Any] = []
        for original, spec in zip(self._nest.leaves, self._specs, strict=True):
            if spec is NUMBER:
                leaves.append(finish_number(reduce_numbers(next(columns), self.op), self.op, self._group_size))
            elif isinstance(original, torch.Tensor):
                leaves.append(next(results))
            else:
                leaves.append(arrays.like(original, next(results)))
        return self._nest.rebuild(leaves)

    def _take_apart(self, value: Any, op: str, deterministic: bool) -> Plan:
        self.op = op
        self._nest = Nest(value)
        self._tensors: list[torch.Tensor] = []
        self._own_numbers: list[Number] = []
        self.grad_inputs: list[torch.Tensor] = []
        self._specs = tuple(self._nest.map(self._add_leaf))
        self.describe_leaves = partial(leaves_by_place, self._nest, self._specs)
        self.metadata = _write(
            self._own_numbers, [i for i, each in enumerate(self.grad_inputs) if tensors.is_tracked(each)]
        )
        return plan_for(self._specs, op, deterministic, self._nest)

    def _add_leaf(self, leaf: Any) -> tensors.Spec | str:
        if isinstance(leaf, torch.Tensor):
            tensor = tensors.plain(leaf)
            self.grad_inputs.append(leaf if tensors.is_tracked(leaf) else tensor)
            spec = tensors.spec(tensor)
        elif type(leaf) is float or (isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)):
            self._own_numbers.append(check_number(leaf, self.op))
            return NUMBER
        elif arrays.is_numpy(leaf):
            tensor = arrays.to_tensor(leaf)
            self.grad_inputs.append(tensor)
            spec = ("numpy", *tensors.spec(tensor)[1:])
        else:
            raise TypeError(
                f"a {type(leaf).__name__} cannot be reduced, only tensors, arrays and numbers; try all_gather, "
                "or make a class that holds them a dataclass or register it with torch's pytree"
            )
        result_dtype(tensor.dtype, self.op)  # raises for a dtype that the op does not take
        self._tensors.append(tensor)
        return spec


class ReduceValue(_ValueReduction):
    """To the member at position `root`, or to all if that is None."""

    def __init__(self, value: Any, op: str, root: int | None, *, deterministic: bool) -> None:
        plan = self._take_apart(value, op, deterministic)
        super().__init__(self._tensors, None, op, root, deterministic=deterministic, plan=plan)

    def _handshake(self, channel: Channel) -> None:
        """A large group merges the members' metadata up a tree where that gives the same result."""
        own = self.metadata or b""
        if channel.is_large:
            if not all_reduce_fingerprints(channel, len(own))[0]:
                return
            # Not for "prod": a partial product of ints can outgrow any fixed length, even if the total is zero.
            if not (self._own_numbers and (self.deterministic or self.op == "prod")):
                longest = _LONGEST_NUMBER * (self.leaves.count + 1)
                self.all_metadata = [merge_texts(channel, own, longest, self._merge)]
                return
        super()._handshake(channel)

    def _merge(self, metadata: Sequence[bytes]) -> bytes:
        rows, tracked = _read(metadata)
        return _write([reduce_numbers(column, self.op) for column in zip(*rows, strict=True)], tracked)


class ReduceScatterValue(_ValueReduction, ReduceScatter):
    """Each member gets its part of every leaf."""

    def __init__(self, value: Any, op: str, dim: Any, sizes: Any, group: ResolvedGroup, *, deterministic: bool) -> None:
        plan = self._take_apart(value, op, deterministic)
        shard = Shard(dim, sizes)
        size = len(group.ranks)
        placements.check_count(shard, size)
        with transforms.suspended():
            parts = [_split(tensor, shard, size) for tensor in self._tensors]
        shares = [*zip(*parts, strict=True)] or [()] * size
        super().__init__(shares, None, op, group, deterministic=deterministic, plan=plan)
        self.dim = shard.dim
        self.fields += (("dim", str(shard.dim)), ("sizes", str(shard.sizes and list(shard.sizes))))


def leaves_by_place(nest: Nest, specs: Sequence[tensors.Spec | str]) -> dict[str, str]:
    return dict(zip(nest.places(), describe(specs), strict=True))


def _write(numbers: Sequence[Number], tracked: Sequence[int]) -> bytes:
    return _to_json([numbers, tracked]).encode() if numbers or tracked else b""


def _read(metadata: Sequence[bytes]) -> tuple[list[list[Number]], list[int]]:
    """Each member's numbers, and the indices of the tensors that require grad on any member."""
    rows, tracked = [], set()
    for text in filter(None, metadata):
        numbers, indices = read_json(text, _Metadata, "a member's numbers")
        rows.append([complex(*number) if type(number) is tuple else number for number in numbers])
        tracked.update(indices)
    return rows, sorted(tracked)


def _split(tensor: torch.Tensor, shard: Shard, count: int) -> Sequence[torch.Tensor]:
    """A 0-d tensor goes to every member whole."""
    if tensor.ndim == 0:
        return [tensor] * count
    check_dim(shard.dim, tensor.shape)
    return tensor.split_with_sizes(placements.lengths(shard, tensor.shape[shard.dim], count), shard.dim)
