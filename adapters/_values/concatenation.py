"""Gathering with `dim`: whether the members' values fit together, and joining them.

Large pieces are received straight into the joined result.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arguments import check_dim, read_dim
from .._collectives import tensors, transforms
from .._collectives.arithmetic import check_number
from .._communicator.call import Call
from .._communicator.mismatch import mismatch, shorten
from .._errors import read_json
from .._transport.interface import CPU
from .._transport.limits import Limits
from . import arrays
from .decoding import Decoder, allocate_buffer
from .encoding import Encoded
from .nest import Nest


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


_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class _Piece(NamedTuple):
    kind: str  # as in "numpy float32" or "cuda int64"
    shape: list[int]
    is_number: bool


_Layout = tuple[str, list[tuple[str, list[int], bool] | None], list[Direct]] | None


class Concatenation:
    """Each member receives all members' metadata, so that all raise if the values cannot be concatenated."""

    direct: DirectJoin | None = None  # after `check`, if any member has pieces to be received in place

    def __init__(self, value: Any, dim: Any) -> None:
        self.dim = read_dim(dim)
        self._nest = None if value is None else Nest(value)
        self._pieces = self._nest.map(self._describe) if self._nest else []

    def announce(self, encoded: Encoded, limits: Limits) -> bytes:
        """This member's metadata."""
        direct = choose(self._nest.leaves, encoded, self.dim, limits) if self._nest else []
        layout = self._nest and [self._nest.outline("*" * len(self._pieces)), self._pieces, direct]
        return json.dumps(layout).encode()

    def check(self, call: Call, metadata: Sequence[bytes]) -> None:
        layouts = [read_json(text, _Layout, "a member's layout") for text in metadata]
        if len({layout[0] for layout in layouts if layout}) > 1:
            outlines = shorten([layout[0] if layout else "" for layout in layouts])
            problem = "values that are joined along a dim need the same structure"
            raise mismatch(call, problem, [outline or "None" for outline in outlines])
        count = max((len(layout[1]) for layout in layouts if layout), default=0)
        for index in range(count):
            pieces = [_Piece(*layout[1][index]) if layout and layout[1][index] else None for layout in layouts]
            if not self._fit([piece for piece in pieces if piece and 0 not in piece.shape]):
                place = self._nest.place(index) if self._nest else f"leaf {index}"
                problem = f"{place} needs one dtype, and shapes that differ only in dim {self.dim}"
                raise mismatch(call, problem, [f"{piece.kind}{piece.shape}" if piece else "None" for piece in pieces])
        if any(layout and layout[2] for layout in layouts):
            shapes = [[_filled_shape(piece) for piece in layout[1]] if layout else [] for layout in layouts]
            self.direct = DirectJoin(self.dim, shapes, [layout[2] if layout else [] for layout in layouts])

    def apply(self, values: Sequence[Any]) -> Any:
        if self._nest and self._nest.is_leaf:
            return self._join(0, dict(enumerate(values)))
        nests = {member: Nest(value) for member, value in enumerate(values) if value is not None}
        if not nests:
            return None
        columns = enumerate(zip(*[nest.leaves for nest in nests.values()], strict=True))
        joined = (self._join(index, dict(zip(nests, column, strict=True))) for index, column in columns)
        return (self._nest or next(iter(nests.values()))).rebuild(joined)

    def _describe(self, leaf: Any) -> _Piece | None:
        if leaf is None:
            return None
        array = _as_array(tensors.plain(leaf) if isinstance(leaf, torch.Tensor) else leaf)
        if 0 not in array.shape:
            check_dim(self.dim, array.shape)
        if isinstance(array, torch.Tensor):
            return _Piece(tensors.describe(array).partition("[")[0], list(array.shape), type(leaf) in _NUMBER_DTYPES)
        return _Piece(f"numpy {array.dtype}", list(array.shape), False)

    def _fit(self, pieces: Sequence[_Piece]) -> bool:
        if all(piece.is_number for piece in pieces):
            return True
        if not all(-len(piece.shape) <= self.dim < len(piece.shape) for piece in pieces):
            return False
        others = {
            (
                piece.kind,
                *(size for dim, size in enumerate(piece.shape) if dim != self.dim % len(piece.shape)),
            )
            for piece in pieces
        }
        return len(others) == 1

    def _join(self, index: int, column: Mapping[int, Any]) -> Any:
        """`column` has each member's leaf at that index."""
        by_member = {member: _as_array(leaf) for member, leaf in column.items() if leaf is not None}
        if not by_member:
            return None
        pieces = [*by_member.values()]
        filled, empty = [each for each in pieces if 0 not in each.shape], [each for each in pieces if 0 in each.shape]
        if self.direct and index in self.direct.columns:
            return _tied(self.direct.join(index, by_member), empty)
        if not filled:
            described = [piece for leaf in column.values() if (piece := self._describe(leaf))]
            filled = pieces if self._fit(described) else pieces[:1]
            if len(filled) == 1:
                return _tied(pieces[0], pieces[1:])
        if isinstance(filled[0], np.ndarray):
            return np.concatenate(filled, self.dim, dtype=filled[0].dtype)
        with torch.autocast(filled[0].device.type, enabled=False):
            joined = torch.cat(filled, self.dim)  # promotes only numbers, since all else has one dtype
        return _tied(joined, empty)


def _filled_shape(piece: tuple[str, list[int], bool] | None) -> list[int] | None:
    return piece[1] if piece and 0 not in piece[1] else None


def _tied(joined: Any, left_out: Sequence[Any]) -> Any:
    """`joined`, made to require grad if one of the empty pieces that were left out of it does."""
    tracked = [piece for piece in left_out if getattr(piece, "requires_grad", False)]
    if tracked and tensors.is_differentiable(joined) and not joined.requires_grad:
        return joined - tracked[0].real.sum().to(joined.device)
    return joined


def _as_array(leaf: Any) -> Any:
    """A tensor or NumPy array with at least one dimension."""
    if isinstance(leaf, torch.Tensor):
        return leaf if leaf.ndim else leaf.reshape(1)
    if arrays.is_numpy(leaf):
        return np.atleast_1d(leaf)
    if type(leaf) in _NUMBER_DTYPES:
        return torch.tensor([check_number(leaf, "sum")], dtype=_NUMBER_DTYPES[type(leaf)], device=CPU)
    raise TypeError(f"a {type(leaf).__name__} cannot be joined along a dim; leave dim out to get a list")
