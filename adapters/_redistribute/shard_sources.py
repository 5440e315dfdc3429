"""Where the tensors of a redistribution lie, as every rank works it out from the source ranks' metadata."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .._cache import Cache
from .._collectives import tensors
from .._collectives.arithmetic import result_dtype
from .._errors import name_ranks
from .._values.placements import Grid, Partial, Placements, Replicate
from . import shard_metadata, tiling
from .boxes import Shape
from .shard_metadata import OTHER, Column, Piece, pieces_in
from .tiling import Tiling

BYTES_PER_LEAF = 700
"""Roughly what a plan holds for each description of a leaf, beside its tilings."""


class Source(NamedTuple):
    """One tensor of the value."""

    piece: Piece  # of the first rank that sends it
    tiling: Tiling  # of the ranks that send it
    copies: Tiling  # of all that hold it, and so get its gradient
    is_tracked: bool


@dataclass(frozen=True, eq=False)
class SourceLayout:
    """How the whole value is distributed over the source ranks."""

    columns: Mapping[str, Column]  # every leaf, by place; under a layout, in the value's order
    sources: Mapping[str, Source]  # the tensors
    digest: bytes
    size: int  # roughly, in bytes


_known: Cache[SourceLayout] = Cache()


def read_source_layout(grid: Grid, is_layout: bool, metadata: tuple[bytes, ...]) -> SourceLayout:
    """Work out the source layout from the metadata of the grid's ranks. Raises `MisfitError`."""
    if found := _known.get(key := (grid, is_layout, metadata)):
        return found
    texts = dict(zip(grid.ranks, metadata, strict=True))
    columns = shard_metadata.read_values(texts, "value", must_match=is_layout, must_merge=True)
    sources = {}
    for place, column in columns.items():
        if pieces := pieces_in(column):
            with shard_metadata.blaming(place, column):
                if OTHER in column.values() or (is_layout and len(pieces) < len(column)):
                    raise ValueError("only some of the pieces are tensors")
                sources[place] = _from_layout(grid, pieces) if is_layout else _from_descriptions(pieces)
    joined = b"".join(metadata)
    size = len(joined) + BYTES_PER_LEAF * sum(map(len, columns.values()))
    size += tiling.size_of(each for source in sources.values() for each in (source.tiling, source.copies))
    return _known.put(key, SourceLayout(columns, sources, hashlib.blake2b(joined, digest_size=16).digest(), size), size)


def spreads(
    pieces: Mapping[tuple[int, ...], Piece], layout: Grid | None = None
) -> dict[tuple[Grid, Placements], dict[tuple[int, ...], Piece]]:
    """The pieces by the grid and placements that they state. Ranks may have a tensor on separate meshes."""
    found: dict[tuple[Grid, Placements], dict[tuple[int, ...], Piece]] = {}
    for ranks, piece in pieces.items():
        grid = piece.grid or layout
        spread = (grid, piece.placements) if grid else (Grid(ranks, (len(ranks),)), (Replicate(),))
        found.setdefault(spread, {})[ranks] = piece
    return found


def whole_replicas(spread: tuple[Grid, Placements], shape: Shape, ranks: frozenset[int], side: str) -> Tiling:
    """The replicas of which `ranks` hold every piece. Raises `ValueError` if there is none."""
    if found := tiling.within(tiling.from_whole(*spread, shape), ranks):
        return found
    raise ValueError(
        f"it also has pieces on {name_ranks(sorted({*spread[0].ranks} - ranks))}; "
        f"each of those must be in {side}, and pass that tensor with the same placements"
    )


def holders(pieces: Mapping[tuple[int, ...], Piece]) -> frozenset[int]:
    return frozenset().union(*pieces)


def _from_layout(grid: Grid, pieces: Mapping[tuple[int, ...], Piece]) -> Source:
    first = _common_piece(pieces)
    shapes = {rank: piece.shape for ranks, piece in pieces.items() for rank in ranks}
    whole = tiling.from_pieces(grid, first.placements, tuple(shapes[rank] for rank in grid.ranks))
    return Source(first, whole, whole, any(piece.is_tracked for piece in pieces.values()))


def _from_descriptions(pieces: Mapping[tuple[int, ...], Piece]) -> Source:
    """It comes from the first rank that has it: from that rank alone if it is plain, or else from that rank's mesh."""
    if len({piece.shape for piece in pieces.values()}) > 1:
        raise ValueError("the copies differ in shape; if they are pieces of one tensor, give src as a Layout")
    spread, sending = next(iter(spreads(pieces).items()))
    first = _common_piece(sending)
    senders = holders(sending) if first.grid else frozenset(spread[0].ranks[:1])
    alike = {ranks: piece for ranks, piece in pieces.items() if (piece.kind, piece.dtype) == (first.kind, first.dtype)}
    copies = tuple((tiling.from_whole(*each, first.shape), holders(held)) for each, held in spreads(alike).items())
    is_tracked = any(piece.is_tracked for piece in alike.values())
    return Source(first, whole_replicas(spread, first.shape, senders, "src"), tiling.union(copies), is_tracked)


def _common_piece(pieces: Mapping[tuple[int, ...], Piece]) -> Piece:
    """The first piece, once all are known to be parts of one tensor."""
    first = next(iter(pieces.values()))
    if len({(piece.kind, piece.dtype) for piece in pieces.values()}) > 1:
        raise ValueError("the pieces differ in dtype or kind of device")
    if len({piece.placements for piece in pieces.values()}) > 1:
        raise ValueError("the ranks disagree on the placements")
    dtype = tensors.DTYPES[first.dtype]
    if Partial() in first.placements and result_dtype(dtype, "sum") is not dtype:
        raise ValueError(f"the sum of {dtype} is of another dtype, so it cannot be Partial")
    return first
