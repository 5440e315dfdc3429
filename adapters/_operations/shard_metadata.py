"""What the ranks of a redistribution tell each other, and the routes that all of them work out from it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._cache import cached
from .._environment.signals import reraise_if_from_handler
from .._errors.validation import read_json
from .._layouts import boxes, placements, tiling
from .._layouts.placements import Grid, Partial, Placements, Replicate, WrittenPlacement
from .._layouts.schedule import Route
from .._values import tensors
from .._values.nest import Nest
from .arithmetic import result_dtype
from .mismatch import shorten

_SourceMetadata = tuple[str, list[tuple[str, str, list[int], bool, list[WrittenPlacement]] | None]]
_TargetMetadata = list[tuple[list[WrittenPlacement], list[WrittenPlacement]]] | str

Target = tuple[Placements, Placements]
"""The placements of a tensor on the destination, and those of its gradient."""


class MisfitError(Exception):
    """Becomes a `MismatchError`. `had` says what each rank passed; `leaf` is None if the whole value is at fault."""

    def __init__(self, problem: str, had: Mapping[int, str], leaf: int | None = None) -> None:
        self.problem, self.had, self.leaf = problem, had, leaf


class _Piece(NamedTuple):
    kind: str
    dtype: str
    shape: tuple[int, ...]
    is_tracked: bool
    placements: Placements

    def __str__(self) -> str:
        return f"{self.kind} {self.dtype}{list(self.shape)} as {show(self.placements)}".removeprefix("cpu ")


class Source(NamedTuple):
    """One tensor of the value."""

    leaf: int
    pieces: Mapping[int, _Piece]  # by rank
    tiling: tiling.Tiling
    is_tracked: bool


@dataclass(frozen=True, eq=False)
class SourceLayout:
    """How the whole value is distributed over the source ranks."""

    sources: Sequence[Source]
    tracked: Sequence[int]  # the indices of the sources that require grad
    digest: bytes
    size: int  # roughly, in bytes


def show(each: Placements) -> str:
    return str(each[0] if len(each) == 1 else list(each))


def describe_source(nest: Nest, placed: Sequence[Placements | None]) -> bytes:
    """A source rank's metadata. `placed` has the placements of each tensor, and None for any other leaf."""
    leaves = [
        each and (*tensors.spec(leaf), tensors.is_tracked(leaf), placements.write(each))
        for leaf, each in zip(nest.leaves, placed, strict=True)
    ]
    return json.dumps([nest.outline("*" * len(leaves)), leaves]).encode()


def describe_targets(targets: Sequence[Target] | str) -> bytes:
    """A destination rank's metadata: the placements that its function gave, or the error that it raised."""
    return json.dumps(
        targets if isinstance(targets, str) else [list(map(placements.write, w)) for w in targets]
    ).encode()


@cached(lambda grid, metadata: 40 * sum(map(len, metadata)))
def read_source_layout(grid: Grid, metadata: tuple[bytes, ...]) -> SourceLayout:
    """Work out the source layout from the metadata of the grid's ranks. Raises `MisfitError`."""
    outlines, leaves = zip(*[read_json(text, _SourceMetadata, "a rank's pieces") for text in metadata], strict=True)
    if len(set(outlines)) > 1:
        raise MisfitError("the values differ in structure", dict(zip(grid.ranks, shorten(outlines), strict=True)))
    sources = []
    for leaf, column in enumerate(zip(*leaves, strict=True)):
        pieces = [each and _read_piece(*each) for each in column]
        if any(pieces):
            with _blaming(leaf, dict(zip(grid.ranks, pieces, strict=True))):
                sources.append(_assemble(leaf, grid, pieces))
    joined = b"".join(metadata)
    tracked = [index for index, source in enumerate(sources) if source.is_tracked]
    return SourceLayout(sources, tracked, hashlib.blake2b(joined, digest_size=16).digest(), 40 * len(joined))


def agreed_targets(found: SourceLayout, metadata: Mapping[int, bytes]) -> tuple[Target, ...]:
    """The placements that all destination ranks state in their metadata. Raises `MisfitError` if they differ."""
    stated = {rank: _read_targets(text) for rank, text in metadata.items()}
    if refusals := {rank: f"raised {each}" for rank, each in stated.items() if isinstance(each, str)}:
        raise MisfitError("the placements that a function gave were refused", refusals)
    lists = {rank: each for rank, each in stated.items() if not isinstance(each, str)}
    for source, column in zip(found.sources, zip(*lists.values(), strict=True), strict=True):
        if len(set(column)) > 1:
            had = {rank: f"wants {show(a)}, with grad={show(b)}" for rank, (a, b) in zip(lists, column, strict=True)}
            raise MisfitError("the ranks disagree on the placements", had, source.leaf)
    return next(iter(lists.values()))


@cached(lambda found, grid, targets: found.size + tiling.BYTES_PER_RANK * len(targets) * len(grid.ranks))
def routes(found: SourceLayout, grid: Grid, targets: tuple[Target, ...]) -> tuple[tuple[Route, ...], tuple[Route, ...]]:
    """The route of each tensor to the grid, and the route back for the gradient of each one that requires grad."""
    there, back = [], []
    for source, (wanted, gradient) in zip(found.sources, targets, strict=True):
        piece, shape = next(iter(source.pieces.values())), boxes.shape_of(source.tiling.box)
        with _blaming(source.leaf, source.pieces):
            wanted, gradient = tiling.normalized(wanted, shape), tiling.normalized(gradient, shape)
            if tuple(Replicate() if each == Partial() else each for each in gradient) != wanted:
                raise ValueError(
                    f"grad={show(gradient)} does not fit {show(wanted)}: only Replicate may become Partial"
                )
            kind = (piece.kind, tensors.DTYPES[piece.dtype])
            there.append(Route(*kind, source.tiling, tiling.from_whole(grid, wanted, shape)))
            if source.is_tracked:
                back.append(Route(*kind, tiling.from_whole(grid, gradient, shape), source.tiling))
    return tuple(there), tuple(back)


def _read_piece(kind: str, dtype: str, shape: list[int], is_tracked: bool, placed: list[WrittenPlacement]) -> _Piece:
    return _Piece(kind, dtype, tuple(shape), is_tracked, placements.read(placed))


def _assemble(leaf: int, grid: Grid, pieces: Sequence[_Piece]) -> Source:
    if not all(pieces):
        raise ValueError("only some of the pieces are tensors")
    first = pieces[0]
    if len({(piece.kind, piece.dtype) for piece in pieces}) > 1:
        raise ValueError("the pieces differ in dtype or kind of device")
    if len({piece.placements for piece in pieces}) > 1:
        raise ValueError("the ranks disagree on the placements")
    dtype: torch.dtype = tensors.DTYPES[first.dtype]
    if Partial() in first.placements and result_dtype(dtype, "sum") is not dtype:
        raise ValueError(f"the sum of {dtype} is of another dtype, so it cannot be Partial")
    whole = tiling.from_pieces(grid, first.placements, tuple(piece.shape for piece in pieces))
    return Source(leaf, dict(zip(grid.ranks, pieces, strict=True)), whole, any(piece.is_tracked for piece in pieces))


@cached(lambda text: 40 * len(text))
def _read_targets(text: bytes) -> tuple[Target, ...] | str:
    written = read_json(text, _TargetMetadata, "a rank's placements")
    return written if isinstance(written, str) else tuple((placements.read(a), placements.read(b)) for a, b in written)


@contextmanager
def _blaming(leaf: int, pieces: Mapping[int, _Piece | None]) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        reraise_if_from_handler(error)
        raise MisfitError(str(error), {rank: str(each or "no tensor") for rank, each in pieces.items()}, leaf) from None
