"""Receiving the large pieces of a gather with `dim` straight into the joined result.

A piece that is contiguous both where it is and in the result is ordinary payload. Any other travels apart, after the
payload, in blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from .._collectives import blocks, limits, tensors, transforms
from .._collectives.channel import Channel
from .._transport.buffers import Scratch
from .._transport.interface import CPU
from . import arrays
from .decoding import Decoder, allocate_buffer
from .encoding import Encoded

Route = Literal["payload", "host", "device"]


class Direct(NamedTuple):
    """A member's piece that is to be received in place."""

    leaf: int
    buffer: int  # its index in the member's header
    itemsize: int
    route: Route


class _Column(NamedTuple):
    joined: Any  # a tensor or an array
    places: dict[int, Any]  # a view of it for each member that has a piece


def choose(leaves: Sequence[Any], encoded: Encoded, dim: int) -> list[Direct]:
    """A few small pieces are joined faster by `torch.cat`."""
    on_host = sum(each.nbytes for each in encoded.tensors if each.is_cpu)
    on_device = sum(each.nbytes for each in encoded.tensors if not each.is_cpu)
    if on_host <= limits.EAGER and not on_device:
        return []
    chosen: dict[int, Direct] = {}  # by buffer: a tensor that the value holds twice arrives once
    for index, leaf in enumerate(leaves):
        buffer = encoded.indices.get(id(leaf))
        if buffer is None or not leaf.ndim or not (data := encoded.tensors[buffer]).nbytes:
            continue
        route: Route = "host" if data.is_cpu else "device"
        is_one_block = math.prod(leaf.shape[:dim]) == 1 and tensors.is_dense(data)
        if is_one_block:
            route = "payload"
        elif on_host <= limits.EAGER if data.is_cpu else on_device <= limits.DEVICE_CHUNK:
            continue
        chosen.setdefault(buffer, Direct(index, buffer, leaf.itemsize, route))
    return [*chosen.values()]


def apart(direct: Sequence[Direct]) -> set[int]:
    return {each.buffer for each in direct if each.route != "payload"}


class DirectJoin:
    """`shapes[member][leaf]` is None where the member adds nothing. The shapes have been checked to fit together."""

    def __init__(self, dim: int, shapes: Sequence[Sequence[Any]], direct: Sequence[Sequence[Direct]]) -> None:
        self._dim, self._shapes, self._direct = dim, shapes, direct
        self.columns: dict[int, _Column] = {}  # by leaf

    def allocate(
        self, member: int, decoder: Decoder, max_bytes: float, accelerator: Callable[[], torch.device]
    ) -> None:
        """`decoder.allocate`, with the member's direct pieces in their places."""
        for each in self._direct[member]:
            if each.leaf not in self.columns:
                kind, dtype, _ = decoder.spec(each.buffer)
                lengths, shape = self._lengths(each.leaf), list(self._shapes[member][each.leaf])
                shape[self._dim] = sum(lengths.values())
                joined = allocate_buffer(kind, dtype, shape, accelerator)
                self.columns[each.leaf] = _Column(joined, _split(joined, lengths, self._dim))
        into = {each.buffer: self.columns[each.leaf].places[member] for each in self._direct[member]}
        decoder.allocate(max_bytes, accelerator, into, apart(self._direct[member]))

    def transfer(self, channel: Channel, own: Encoded, root: int | None) -> None:
        """Move the pieces that travel apart, to the member at position `root` or to all."""
        for route in ("host", "device"):
            rows = [[each for each in direct if each.route == route] for direct in self._direct]
            if any(rows):
                self._transfer(channel, rows, own, root, on_device=route == "device")

    def join(self, leaf: int, pieces: Mapping[int, Any]) -> Any:
        """The result, given the members' pieces. Those that were too small to be received in place are copied in."""
        joined, places = self.columns[leaf]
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

    def _transfer(
        self, channel: Channel, rows: Sequence[Sequence[Direct]], own: Encoded, root: int | None, *, on_device: bool
    ) -> None:
        me, receives = channel.position, root in (None, channel.position)
        sources = [self._source(own, each, me) for each in rows[me]]
        places = [[self._place(each, member) for each in row if receives] for member, row in enumerate(rows)]
        if receives:
            for place, source in zip(places[me], sources, strict=True):
                place.copy_(source)
        limit = max((limits.DEVICE_CHUNK if on_device else limits.CHUNK // 2) // max(channel.size - 1, 1), 1)
        grids = [[(self._shapes[member][each.leaf], each.itemsize) for each in row] for member, row in enumerate(rows)]
        device = channel.accelerator() if on_device else CPU
        for_sending, for_receiving = Scratch(device), [Scratch(device) for _ in rows]
        for batches in zip_longest(*[blocks.batches(grid, limit) for grid in grids], fillvalue=list[blocks.Block]()):
            mine = (
                [] if root == me else blocks.densified([sources[b.tensor][b.where] for b in batches[me]], for_sending)
            )
            views = [
                [places[member][b.tensor][b.where] for b in batch if receives and member != me]
                for member, batch in enumerate(batches)
            ]
            inboxes = [*map(blocks.stand_ins, views, for_receiving)]
            longest = max(sum(block.nbytes for block in batch) for batch in batches)
            sends = [mine if root in (None, member) else () for member in range(channel.size)]
            if channel.size > 1:
                channel.all_to_all_in_chunks(sends, inboxes, longest, on_device=on_device, is_gather=root is None)
            for row, inbox in zip(views, inboxes, strict=True):
                for view, arrived in zip(row, inbox, strict=True):
                    if arrived is not view:
                        view.copy_(arrived)

    def _source(self, own: Encoded, piece: Direct, me: int) -> torch.Tensor:
        data = tensors.plain(own.tensors[piece.buffer])
        is_array = own.specs[piece.buffer][0] == "array"
        return data.view(*self._shapes[me][piece.leaf], piece.itemsize) if is_array else data

    def _place(self, piece: Direct, member: int) -> torch.Tensor:
        """An array's place is given as its bytes, with one more dimension."""
        joined, places = self.columns[piece.leaf]
        if isinstance(joined, np.ndarray):
            as_bytes = arrays.as_bytes(joined).view(*joined.shape, joined.itemsize)
            places = _split(as_bytes, self._lengths(piece.leaf), self._dim % joined.ndim)
        place: torch.Tensor = places[member]
        return place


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


def _split(joined: Any, lengths: Mapping[int, int], dim: int) -> dict[int, Any]:
    if isinstance(joined, np.ndarray):
        return dict(zip(lengths, np.split(joined, [*accumulate(lengths.values())][:-1], dim), strict=True))
    # Autograd must not take them for views of the result, since they will be its inputs.
    return dict(zip(lengths, [part.data for part in joined.split_with_sizes([*lengths.values()], dim)], strict=True))
