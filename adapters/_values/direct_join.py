"""Receiving the large pieces of a gather with `dim` straight into the joined result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from .._collectives import tensors, transforms
from .._transport.limits import Limits
from . import arrays
from .decoding import Decoder, allocate_buffer
from .encoding import Encoded


class Direct(NamedTuple):
    """A member's piece that is to be received in place."""

    leaf: int
    buffer: int  # its index in the member's header
    is_strided_on_device: bool  # in the result


class _Column(NamedTuple):
    joined: Any  # a tensor or an array
    places: dict[int, Any]  # a view of it for each member that has a piece
    memories: dict[int, torch.Tensor]  # the same as tensors. An array's has its bytes as one more dimension


def choose(leaves: Sequence[Any], encoded: Encoded, dim: int, limits: Limits) -> list[Direct]:
    """A few small pieces are joined faster by `torch.cat`."""
    on_host = sum(each.nbytes for each in encoded.tensors if each.is_cpu)
    on_device = sum(each.nbytes for each in encoded.tensors if not each.is_cpu)
    if on_host <= limits.eager and not on_device:
        return []
    chosen: dict[int, Direct] = {}  # by buffer: a tensor that the value holds twice arrives once
    for index, leaf in enumerate(leaves):
        buffer = encoded.indices.get(id(leaf))
        if buffer is None or not leaf.ndim or not (data := encoded.tensors[buffer]).nbytes:
            continue
        is_strided = math.prod(leaf.shape[:dim]) > 1
        is_small = on_host <= limits.eager if data.is_cpu else on_device <= limits.device_chunk
        if not (is_strided and is_small):
            chosen.setdefault(buffer, Direct(index, buffer, is_strided and not data.is_cpu))
    return [*chosen.values()]


class DirectJoin:
    """`shapes[member][leaf]` is None where the member adds nothing. The shapes have been checked to fit together."""

    def __init__(self, dim: int, shapes: Sequence[Sequence[Any]], direct: Sequence[Sequence[Direct]]) -> None:
        self._dim, self._shapes, self._direct = dim, shapes, direct
        self.columns: dict[int, _Column] = {}  # by leaf
        self.is_strided_on_device = any(each.is_strided_on_device for pieces in direct for each in pieces)

    def allocate(
        self, member: int, decoder: Decoder, max_bytes: float, accelerator: Callable[[], torch.device]
    ) -> None:
        """`decoder.allocate`, with the member's direct pieces in their places."""
        into = {}
        for leaf, buffer, _ in self._direct[member]:
            if leaf not in self.columns:
                kind, dtype, _ = decoder.spec(buffer)
                lengths = self._lengths(leaf)
                shape = list(self._shapes[member][leaf])
                shape[self._dim] = sum(lengths.values())
                self.columns[leaf] = _split(allocate_buffer(kind, dtype, shape, accelerator), lengths, self._dim)
            into[buffer] = (self.columns[leaf].places[member], self.columns[leaf].memories[member])
        decoder.allocate(max_bytes, accelerator, into)

    def join(self, leaf: int, pieces: Mapping[int, Any]) -> Any:
        """The result, given the members' pieces. Those that were too small to be received in place are copied in."""
        joined, places, _ = self.columns[leaf]
        filled = [pieces[member] for member in places]
        late = {index: place for index, place in enumerate(places.values()) if place is not filled[index]}

        def complete(arrived: Sequence[Any]) -> Any:
            for index, place in late.items():
                place[...] = arrived[index]
            return joined

        if any(getattr(piece, "requires_grad", False) for piece in filled):
            return _Join.call(complete, self._dim, *filled)
        with transforms.suspended():
            return complete([tensors.plain(each) if isinstance(each, torch.Tensor) else each for each in filled])

    def _lengths(self, leaf: int) -> dict[int, int]:
        return {
            member: shapes[leaf][self._dim] for member, shapes in enumerate(self._shapes) if shapes and shapes[leaf]
        }


class _Join(transforms.Function):
    """`torch.cat` for autograd, of pieces that `complete` puts together without a copy."""

    @staticmethod
    def forward(complete: Callable[[Sequence[Any]], torch.Tensor], dim: int, *pieces: torch.Tensor) -> torch.Tensor:
        return complete(pieces)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.dim, *pieces = inputs
        ctx.lengths = [piece.shape[ctx.dim] for piece in pieces]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        whole = gradients[0] if gradients[0].layout is torch.strided else gradients[0].to_dense()
        return None, None, *whole.split_with_sizes(ctx.lengths, ctx.dim)


def _split(joined: Any, lengths: Mapping[int, int], dim: int) -> _Column:
    is_array = isinstance(joined, np.ndarray)
    memory = arrays.as_bytes(joined).view(*joined.shape, joined.itemsize) if is_array else joined
    # Autograd must not take them for views of the result, since they will be its inputs.
    memories = [part.data for part in memory.split_with_sizes([*lengths.values()], dim % joined.ndim)]
    places = np.split(joined, [*accumulate(lengths.values())][:-1], dim) if is_array else memories
    return _Column(joined, dict(zip(lengths, places, strict=True)), dict(zip(lengths, memories, strict=True)))
