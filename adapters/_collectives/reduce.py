"""all_reduce, reduce and reduce_scatter of nested values.

Tensors and arrays are reduced as payload. Python numbers are sent as JSON in the handshake's metadata, together with
which tensors require grad.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .._communicator.watchdog import Watchdog
from .._errors import read_json
from .._transport.buffers import Parts, Scratch, allocate, length
from .._values import arrays, placements, tensors, transforms
from .._values.message import NO_MESSAGE, NO_PAYLOAD, Message, Payload
from .._values.nest import Nest
from .._values.placements import Shard
from .._values.scalars import check_dim
from . import blocks, limits, tree_reduce
from .arithmetic import Number, check_number, finish_number, reduce_numbers, result_dtype
from .channel import Channel
from .handshake import Handshake, compare_fingerprints
from .operation import Operation
from .plan import NUMBER, Bucket, leaves_by_place, plan_for
from .reduce_algorithms import reduce_in_chunks, reduce_payloads, reduce_scatter_in_chunks

# A member's numbers, with a complex one as a pair; and the indices of its tensors that require grad.
_Metadata = tuple[list[bool | int | float | tuple[float, float]], list[int]]
_to_json = json.JSONEncoder(separators=(",", ":"), default=lambda z: [z.real, z.imag]).encode
_LONGEST_NUMBER = 56  # in JSON


class _Reduction(Operation):
    is_differentiable = True

    def __init__(self, value: Any, op: str, deterministic: bool) -> None:
        self.op = op
        self.deterministic = deterministic
        self._nest = Nest(value)
        self._tensors: list[torch.Tensor] = []
        self._own_numbers: list[Number] = []
        self.inputs: list[torch.Tensor] = []
        self._specs = tuple(self._nest.map(self._add_leaf))
        self._plan = plan = plan_for(self._nest, self._specs, op, deterministic)
        self.fields, self.leaves, self.leaf_count = plan.fields, plan.leaves, plan.leaf_count
        self.may_launch = plan.host_bytes == math.inf
        self._metadata = _write(
            self._own_numbers, [i for i, each in enumerate(self.inputs) if tensors.is_tracked(each)]
        )

    def result(self) -> Any:
        results, columns = iter(self._results), zip(*self._numbers, strict=True)
        leaves: list[Any] = []
        for original, spec in zip(self._nest.leaves, self._specs, strict=True):
            if spec is NUMBER:
                leaves.append(finish_number(reduce_numbers(next(columns), self.op), self.op, self._group_size))
            elif isinstance(original, torch.Tensor):
                leaves.append(next(results))
            else:
                leaves.append(arrays.like(original, next(results)))
        return self._nest.rebuild(leaves)

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._tensors

    def received(self) -> Iterable[torch.Tensor]:
        return self._results

    def describe_leaves(self) -> dict[str, str]:
        return leaves_by_place(self._nest, self._specs)

    def _add_leaf(self, leaf: Any) -> tensors.Spec | str:
        if isinstance(leaf, torch.Tensor):
            tensor = tensors.plain(leaf)
            self.inputs.append(leaf if tensors.is_tracked(leaf) else tensor)
            spec = tensors.spec(tensor)
        elif type(leaf) is float or (isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)):
            self._own_numbers.append(check_number(leaf, self.op))
            return NUMBER
        elif arrays.is_numpy(leaf):
            tensor = arrays.to_tensor(leaf)
            self.inputs.append(tensor)
            spec = ("numpy", *tensors.spec(tensor)[1:])
        else:
            raise TypeError(
                f"a {type(leaf).__name__} cannot be reduced, only tensors, arrays and numbers; try all_gather, "
                "or make a class that holds them a dataclass or register it with torch's pytree"
            )
        result_dtype(tensor.dtype, self.op)  # raises for a dtype that the op does not take
        self._tensors.append(tensor)
        return spec

    def _allocate_results(self, like: Parts) -> None:
        self._results = [allocate(each.shape, result_dtype(each.dtype, self.op), each.device) for each in like]

    def _eager_message(self, sources: Parts) -> Message:
        """It needs no header, since the fingerprint covers the dtypes and shapes."""
        return Message(b"", Payload([sources[index] for index in self._plan.order], []))

    def _read_metadata(self, metadata: Sequence[bytes], group_size: int) -> None:
        self._group_size = group_size
        self._numbers, self.tracked = _read(metadata)
        self.outputs = [self._results[index] for index in self.tracked]


class Reduce(_Reduction):
    """To the member at position `root`, or to all if that is None."""

    def __init__(self, value: Any, op: str, root: int | None, *, deterministic: bool) -> None:
        super().__init__(value, op, deterministic)
        self.root = root

    def communicate(self, watchdog: Watchdog) -> None:
        channel, plan, sources = Channel(watchdog), self._plan, [*map(tensors.dense, self._tensors)]
        self._receives = self.root in (None, channel.position)
        self._allocate_results(sources)
        if plan.host_bytes <= channel.max_eager_call:
            message = self._eager_message(sources)
            messages = [message if self.root in (None, member) else NO_MESSAGE for member in range(channel.size)]
            handshake = Handshake(channel, messages, self._metadata)
            metadata = handshake.metadata
            if self._receives:
                reduce_payloads(channel, handshake.payloads(int(plan.host_bytes)), plan.buckets, self._results, self.op)
            else:
                handshake.receive_payloads([NO_PAYLOAD] * channel.size)
        else:
            metadata = self._exchange_metadata(channel)
            reduce_in_chunks(channel, plan.buckets, sources, self._results, self.op, deterministic=self.deterministic)
        self._read_metadata(metadata if self._receives else (), channel.size)

    def result(self) -> Any:
        return super().result() if self._receives else None

    def _exchange_metadata(self, channel: Channel) -> list[bytes]:
        """Every member's metadata. A large group merges it up a tree where that gives the same result."""
        if channel.is_large:
            if not compare_fingerprints(channel, len(self._metadata))[0]:
                return []
            # Not for "prod": a partial product of ints can outgrow any fixed length, even if the total is zero.
            if not (self._own_numbers and (self.deterministic or self.op == "prod")):
                longest = _LONGEST_NUMBER * (self.leaf_count + 1)
                return [tree_reduce.merge_texts(channel, self._metadata, longest, self._merge)]
        return Handshake(channel, metadata=self._metadata).metadata

    def _merge(self, metadata: Sequence[bytes]) -> bytes:
        rows, tracked = _read(metadata)
        return _write([reduce_numbers(column, self.op) for column in zip(*rows, strict=True)], tracked)


class ReduceScatter(_Reduction):
    """Each member receives its part of every input, and reduces them."""

    def __init__(self, value: Any, op: str, dim: Any, sizes: Any, size: int, *, deterministic: bool) -> None:
        super().__init__(value, op, deterministic)
        shard = Shard(dim, sizes)
        placements.check_count(shard, size)
        self.dim = shard.dim
        self.fields += (("dim", str(shard.dim)), ("sizes", str(shard.sizes and list(shard.sizes))))
        with transforms.suspended():
            self._parts = [_split(tensor, shard, size) for tensor in self._tensors]

    def communicate(self, watchdog: Watchdog) -> None:
        channel = Channel(watchdog)
        me = channel.position
        shares = [*zip(*self._parts, strict=True)] or [()] * channel.size
        self._allocate_results(shares[me])
        buckets = self._plan.buckets
        if not self.may_launch and max(map(length, shares)) <= channel.eager_bytes:
            messages = [self._eager_message([*map(tensors.dense, share)]) for share in shares]
            handshake = Handshake(channel, messages, self._metadata)
            own = [each._replace(nbytes=length([shares[me][index] for index in each.indices])) for each in buckets]
            reduce_payloads(channel, handshake.payloads(length(shares[me])), own, self._results, self.op)
        else:
            handshake = Handshake(channel, metadata=self._metadata)
            for bucket in buckets:
                self._reduce_in_blocks(channel, bucket, shares)
        self._read_metadata(handshake.metadata, channel.size)

    def _reduce_in_blocks(self, channel: Channel, bucket: Bucket, shares: Sequence[Parts]) -> None:
        """Parts along a later dimension are not contiguous, so they are copied: a few rows of the input at a time."""
        inputs = [self._tensors[index] for index in bucket.indices]
        rows = [each.shape[: self.dim] for each in inputs]
        # A single row needs no copy, and counts as nothing.
        cells = [each.nbytes // row.numel() if row.numel() > 1 else 0 for each, row in zip(inputs, rows, strict=True)]
        limit = limits.DEVICE_CHUNK if bucket.on_device else limits.CHUNK // 2
        scratches = [Scratch(inputs[0].device) for _ in shares]
        for batch in blocks.batches(zip(rows, cells, strict=True), limit):
            views = [[share[bucket.indices[b.tensor]][b.where] for b in batch] for share in (*shares, self._results)]
            sources = [*map(blocks.densified, views[:-1], scratches)]
            reduce_scatter_in_chunks(channel, bucket, sources, views[-1], self.op, deterministic=self.deterministic)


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
