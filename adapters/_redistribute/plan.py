"""Where each tensor lies and where it goes, as every rank works it out from all ranks' metadata.

The public functions raise `MisfitError`. A model's tensors have few shapes, so those that are described alike share
their tilings: each plan is made with a `functools.cache` of its own.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from .._collectives.arithmetic import result_dtype
from .._collectives.tensors import DTYPES
from .._errors import name_ranks
from .._signals import reraise_if_from_handler
from .._values.placements import Grid, Partial, Replicate, show
from .metadata import NONE, OTHER, Column, MisfitError, Piece, Target, at, by_rank, pieces_in, read_values
from .schedule import Route
from .tiling import Box, Shape, Sharding, Tiling, from_pieces, from_whole, normalized, shape_of, size_of, within

_BYTES_PER_LEAF = 700  # roughly what a plan holds for each description of a leaf, beside its tilings
_KEYS_SHOWN = 5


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


class Plan(NamedTuple):
    places: Sequence[str]  # of the tensor that takes each route
    there: tuple[Route, ...]
    size: int  # roughly, in bytes
    results: Mapping[str, int] = {}  # the route whose result goes to each place; tied tensors share one
    tracked: Sequence[int] = ()  # the routes of the tensors that require grad
    back: tuple[Route, ...] = ()  # the routes of their gradients


def read_source(metadata: Mapping[int, bytes], layout: Grid | None) -> SourceLayout:
    """`metadata` is that of the source's ranks. There is no `layout` for a plain group."""
    columns = read_values(metadata, "value", must_match=bool(layout), must_merge=True)
    locate = functools.cache(functools.partial(_in_layout, layout) if layout else _in_plain_group)
    sources = {}
    for place, column in columns.items():
        if pieces := pieces_in(column):
            with _blaming(place, column):
                if OTHER in column.values() or (layout and len(pieces) < len(column)):
                    raise ValueError("only some of the pieces are tensors")
                sources[place] = locate(pieces)
    joined = b"".join(metadata.values())
    size = len(joined) + _BYTES_PER_LEAF * sum(map(len, columns.values()))
    size += size_of(each for source in sources.values() for each in (source.tiling, source.copies))
    return SourceLayout(columns, sources, hashlib.blake2b(joined, digest_size=16).digest(), size)


def to_layout(found: SourceLayout, grid: Grid, targets: Sequence[Target]) -> Plan:
    """The plan that makes new tensors. `targets` has the placements of each source on the grid."""
    by_place = dict(zip(found.sources, targets, strict=True))
    tile = functools.cache(from_whole)
    there: dict[str, Route] = {}
    back: dict[int, Route] = {}
    results: dict[str, int] = {}
    for place, source in found.sources.items():
        twin = source.piece.tied_to
        if twin in results and by_place[twin] == by_place[place] and _is_tied(found, place, twin):
            results[place] = results[twin]
            continue
        shape = shape_of(source.tiling.box)
        kind, dtype = source.piece.kind, DTYPES[source.piece.dtype]
        with _blaming(place, found.columns[place]):
            wanted, grad = (normalized(each, shape) for each in by_place[place])
            if tuple(Replicate() if each == Partial() else each for each in grad) != wanted:
                raise ValueError(f"grad={show(grad)} does not fit {show(wanted)}: only Replicate may become Partial")
            results[place] = len(there)
            there[place] = Route(kind, dtype, source.tiling, tile(grid, wanted, shape))
            if source.is_tracked:
                back[results[place]] = Route(kind, dtype, tile(grid, grad, shape), source.copies)
    size = found.size + size_of([*(each.target for each in there.values()), *(each.source for each in back.values())])
    return Plan([*there], tuple(there.values()), size, results, [*back], tuple(back.values()))


def into_out(found: SourceLayout, metadata: Mapping[int, bytes], layout: Grid | None, strict: bool) -> Plan:
    """The plan that fills `out`. `metadata` describes that of each destination rank, or is empty."""
    texts = {rank: text for rank, text in metadata.items() if text}
    if not texts or (layout and len(texts) < len(metadata)):
        problem = "all the ranks of a Layout pass out=, or none" if layout else "dst must be a Layout without out="
        raise MisfitError(problem, {rank: "passed out" if rank in texts else "passed no out" for rank in metadata})
    columns = read_values(texts, "out", must_match=False, must_merge=False)
    if strict:
        _compare_keys(found, columns)
    route_into = functools.cache(_route_into)
    there: dict[str, Route] = {}
    first_places: dict[tuple[tuple[int, ...], str], str] = {}  # tied tensors are filled once, from the first
    for place, column in columns.items():
        if place not in found.columns:
            continue
        source = found.sources.get(place)
        pieces = pieces_in(column)
        try:
            if (source or pieces) and OTHER in (*column.values(), *found.columns[place].values()):
                raise ValueError("it is a tensor on one side only")
            if source and pieces:
                unfilled = [p for p in pieces if first_places.setdefault((p.ranks, p.tied_to or place), place) == place]
                there[place] = route_into(source, pieces, tuple(unfilled), layout)
        except ValueError as error:
            reraise_if_from_handler(error)
            had = _side_by_side({"the value is": by_rank(found.columns[place]), "out is": by_rank(column)})
            raise MisfitError(f"out does not fit: {error}{at('out', place)}", had) from None
    size = found.size + _BYTES_PER_LEAF * len(there)
    return Plan([*there], tuple(there.values()), size + size_of(each.target for each in there.values()))


def _in_layout(grid: Grid, pieces: Sequence[Piece]) -> Source:
    first = _common_piece(pieces)
    shapes = {rank: piece.shape for piece in pieces for rank in piece.ranks}
    whole = from_pieces(grid, first.placements, tuple(shapes[rank] for rank in grid.ranks))
    return Source(first, whole, whole, any(piece.is_tracked for piece in pieces))


def _in_plain_group(pieces: Sequence[Piece]) -> Source:
    """It comes from the first rank that has it: from that rank alone if it is plain, or else from that rank's mesh."""
    if len({piece.shape for piece in pieces}) > 1:
        raise ValueError("the copies differ in shape; if they are pieces of one tensor, give src as a Layout")
    sharding, sending = next(iter(_by_sharding(pieces).items()))
    first = _common_piece(sending)
    senders = _whole_replicas(sharding, first.shape, _holders(sending) if first.grid else {first.ranks[0]}, "src")
    alike = [piece for piece in pieces if (piece.kind, piece.dtype) == (first.kind, first.dtype)]
    return Source(first, senders, _copies(alike, senders.box), any(piece.is_tracked for piece in alike))


def _route_into(source: Source, pieces: Sequence[Piece], unfilled: Sequence[Piece], layout: Grid | None) -> Route:
    shape = shape_of(source.tiling.box)
    for sharding, alike in _by_sharding(pieces, layout).items():
        if not layout and (others := {piece.shape for piece in alike} - {shape}):
            raise ValueError(f"the source has the shape {list(shape)}, not {list(min(others))}")
        _whole_replicas(sharding, shape, _holders(alike), "dst")
    if layout:
        held = _copies(pieces, source.tiling.box, layout).held
        for piece in pieces:
            for rank in piece.ranks:
                if piece.shape != (own := shape_of(held[rank])):
                    raise ValueError(f"rank {rank}'s piece of the shape {list(shape)} has the shape {list(own)}")
    # Between kinds of device the data crosses as host data, which every rank can take.
    kind = source.piece.kind if all(each.kind == source.piece.kind for each in pieces) else "cpu"
    return Route(kind, DTYPES[source.piece.dtype], source.tiling, _copies(unfilled, source.tiling.box, layout))


def _by_sharding(pieces: Sequence[Piece], layout: Grid | None = None) -> dict[Sharding, list[Piece]]:
    """Ranks may have a tensor on separate meshes."""
    found: dict[Sharding, list[Piece]] = {}
    for piece in pieces:
        grid = piece.grid or layout
        sharding = (grid, piece.placements) if grid else (Grid(piece.ranks, (len(piece.ranks),)), (Replicate(),))
        found.setdefault(sharding, []).append(piece)
    return found


def _copies(pieces: Sequence[Piece], whole: Box, layout: Grid | None = None) -> Tiling:
    """What each rank that has one of these pieces holds."""
    held: dict[int, Box] = {}
    for sharding, alike in _by_sharding(pieces, layout).items():
        ranks = _holders(alike)
        held |= {rank: box for rank, box in from_whole(*sharding, shape_of(whole)).held.items() if rank in ranks}
    return Tiling(whole, held)


def _holders(pieces: Sequence[Piece]) -> set[int]:
    return {rank for piece in pieces for rank in piece.ranks}


def _whole_replicas(sharding: Sharding, shape: Shape, ranks: set[int], side: str) -> Tiling:
    """The replicas of which `ranks` hold every piece. Raises `ValueError` if there is none."""
    if found := within(from_whole(*sharding, shape), ranks):
        return found
    raise ValueError(
        f"it also has pieces on {name_ranks(sorted({*sharding[0].ranks} - ranks))}; "
        f"each of those must be in {side}, and pass that tensor with the same placements"
    )


def _common_piece(pieces: Sequence[Piece]) -> Piece:
    """The first piece, once all are known to be parts of one tensor."""
    if len({(piece.kind, piece.dtype) for piece in pieces}) > 1:
        raise ValueError("the pieces differ in dtype or kind of device")
    if len({piece.placements for piece in pieces}) > 1:
        raise ValueError("the ranks disagree on the placements")
    dtype = DTYPES[pieces[0].dtype]
    if Partial() in pieces[0].placements and result_dtype(dtype, "sum") is not dtype:
        raise ValueError(f"the sum of {dtype} is of another dtype, so it cannot be Partial")
    return pieces[0]


def _is_tied(found: SourceLayout, place: str, twin: str) -> bool:
    """Whether the same ranks have both, and each has one tensor for the two."""
    expected = {each._replace(tied_to=twin) for each in pieces_in(found.columns[twin])}
    return set(pieces_in(found.columns[place])) == expected


@contextmanager
def _blaming(place: str, column: Column) -> Iterator[None]:
    """Turns a refusal of the source's leaf at `place` into a `MisfitError`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        reraise_if_from_handler(error)
        had = {rank: OTHER if text == NONE else text for rank, text in by_rank(column).items()}
        raise MisfitError(f"{error}{at('value', place)}", had) from None


def _compare_keys(found: SourceLayout, columns: Mapping[str, Column]) -> None:
    unwanted, missing = _unmatched("value", found.columns, columns), _unmatched("out", columns, found.columns)
    if unwanted or missing:
        had = _side_by_side({"no destination has": unwanted, "no source has": missing})
        raise MisfitError("the value and out differ in their keys; strict=False moves those that both have", had)


def _unmatched(what: str, own: Mapping[str, Column], other: Mapping[str, Column]) -> dict[int, str]:
    """For each rank, its leaves that the other side lacks. A None there does not count as a tensor."""
    lone: dict[int, list[str]] = {}
    for place, column in own.items():
        if place not in other or (pieces_in(column) and set(other[place].values()) == {NONE}):
            for rank in by_rank(column):
                lone.setdefault(rank, []).append(what + place)
    return {rank: _listed(places) for rank, places in lone.items()}


def _listed(places: Sequence[str]) -> str:
    more = len(places) - _KEYS_SHOWN
    return ", ".join(places[:_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _side_by_side(sides: Mapping[str, Mapping[int, str]]) -> dict[int, str]:
    """One line for each rank, which may be on both sides."""
    return {
        rank: "; ".join(f"{words} {side[rank]}" for words, side in sides.items() if rank in side)
        for rank in set[int]().union(*sides.values())
    }
