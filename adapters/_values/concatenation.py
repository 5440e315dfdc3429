"""Gathering with `dim`: whether the members' values fit together, and joining them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arguments import check_dim, read_dim
from .._collectives import tensors
from .._collectives.arithmetic import check_number
from .._collectives.mismatch import mismatch, shorten
from .._communicator.call import Call
from .._errors import read_json
from .._transport.interface import CPU
from .._transport.limits import Limits
from . import arrays, direct_join
from .direct_join import Direct, DirectJoin
from .encoding import Encoded
from .nest import Nest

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
        direct = direct_join.choose(self._nest.leaves, encoded, self.dim, limits) if self._nest else []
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
