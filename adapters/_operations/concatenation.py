"""Gathering with `dim`: whether the members' values fit together, and joining them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._communicator.call import Call
from .._errors.validation import read_json
from .._transport.interface import CPU
from .._values import arrays, tensors
from .._values.nest import Nest
from .._values.scalars import check_dim, read_dim
from .arithmetic import check_number
from .mismatch import mismatch, shorten

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class _Piece(NamedTuple):
    kind: str  # as in "numpy float32" or "cuda int64"
    shape: list[int]
    is_number: bool


_Layout = tuple[str, list[tuple[str, list[int], bool] | None]] | None


class Concatenation:
    """Each member receives all members' `metadata`, so that all raise if the values cannot be concatenated."""

    def __init__(self, value: Any, dim: Any) -> None:
        self.dim = read_dim(dim)
        self._nest = None if value is None else Nest(value)
        layout = self._nest and [
            self._nest.outline("*" * len(self._nest.leaves)),
            self._nest.map(self._describe),
        ]
        self.metadata = json.dumps(layout).encode()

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

    def is_contiguous_in_result(self, shape: Sequence[int]) -> bool:
        """Whether such a piece, having passed `check`, is a contiguous part of the result."""
        return bool(shape) and 0 not in shape and self.dim % len(shape) == 0

    def apply(self, values: Sequence[Any]) -> Any:
        nests = [Nest(value) for value in values if value is not None]
        if not nests:
            return None
        columns = zip(*[nest.leaves for nest in nests], strict=True)
        return (self._nest or nests[0]).rebuild(self._join(column) for column in columns)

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

    def _join(self, column: Sequence[Any]) -> Any:
        leaves = [leaf for leaf in column if leaf is not None]
        if not leaves:
            return None
        pieces = [_as_array(leaf) for leaf in leaves]
        filled = [piece for piece in pieces if 0 not in piece.shape]
        if not filled:
            described = [piece for leaf in leaves if (piece := self._describe(leaf))]
            filled = pieces if self._fit(described) else pieces[:1]
            if len(filled) == 1:
                return _tied(pieces[0], pieces[1:])
        if isinstance(filled[0], np.ndarray):
            return np.concatenate(filled, self.dim, dtype=filled[0].dtype)
        with torch.autocast(filled[0].device.type, enabled=False):
            joined = torch.cat(filled, self.dim)  # promotes only numbers, since all else has one dtype
        return _tied(joined, [piece for piece in pieces if 0 in piece.shape])


def _tied(joined: Any, left_out: Sequence[Any]) -> Any:
    """`joined`, made to require grad if one of the empty pieces that were left out of it does."""
    tracked = [piece for piece in left_out if getattr(piece, "requires_grad", False)]
    if tracked and tensors.is_differentiable(joined) and not joined.requires_grad:
        return joined - tracked[0].real.sum().to(joined.device)
    return joined


def _as_array(leaf: Any) -> Any:
    """A tensor or NumPy array with at least one dimension."""
    if isinstance(leaf, torch.Tensor):
        return torch.atleast_1d(leaf)  # type: ignore[no-untyped-call]
    if arrays.is_numpy(leaf):
        return np.atleast_1d(leaf)
    if type(leaf) in _NUMBER_DTYPES:
        return torch.tensor([check_number(leaf, "sum")], dtype=_NUMBER_DTYPES[type(leaf)], device=CPU)
    raise TypeError(f"a {type(leaf).__name__} cannot be joined along a dim; leave dim out to get a list")
