"""The route of each tensor of a redistribution: to new tensors under a layout, or into the tensors of `out`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._cache import Cache
from .._collectives import tensors
from .._signals import reraise_if_from_handler
from .._values.placements import Grid, Partial, Replicate, show
from . import boxes, shard_metadata, tiling
from .schedule import Route
from .shard_metadata import NONE, OTHER, Column, MisfitError, Piece, Target, at, by_rank, pieces_in
from .shard_sources import BYTES_PER_LEAF, Source, SourceLayout, holders, spreads, whole_replicas

_KEYS_SHOWN = 5


class Routes(NamedTuple):
    places: Sequence[str]  # of the tensor that takes each route
    there: tuple[Route, ...]
    size: int  # roughly, in bytes
    results: Mapping[str, int] = {}  # the route whose result goes to each place; tied tensors share one
    tracked: Sequence[int] = ()  # the routes of the tensors that require grad
    back: tuple[Route, ...] = ()  # the routes of their gradients


_known: Cache[Routes] = Cache()


def to_layout(found: SourceLayout, grid: Grid, targets: tuple[Target, ...]) -> Routes:
    """`targets` has the placements of each source on the grid. Raises `MisfitError`."""
    if routes := _known.get(key := (found, grid, targets)):
        return routes
    by_place = dict(zip(found.sources, targets, strict=True))
    places, there, results, tracked, back = [], list[Route](), dict[str, int](), [], []
    for place, source in found.sources.items():
        twin = source.piece.tied_to
        if twin in results and by_place[twin] == by_place[place] and _is_tied(found, place, twin):
            results[place] = results[twin]
            continue
        shape, kind = boxes.shape_of(source.tiling.box), (source.piece.kind, tensors.DTYPES[source.piece.dtype])
        with shard_metadata.blaming(place, found.columns[place]):
            wanted, gradient = (tiling.normalized(each, shape) for each in by_place[place])
            if tuple(Replicate() if each == Partial() else each for each in gradient) != wanted:
                raise ValueError(
                    f"grad={show(gradient)} does not fit {show(wanted)}: only Replicate may become Partial"
                )
            if source.is_tracked:
                tracked.append(len(there))
                back.append(Route(*kind, tiling.from_whole(grid, gradient, shape), source.copies))
            results[place] = len(there)
            places.append(place)
            there.append(Route(*kind, source.tiling, tiling.from_whole(grid, wanted, shape)))
    size = found.size + tiling.size_of([*(each.target for each in there), *(each.source for each in back)])
    return _known.put(key, Routes(places, tuple(there), size, results, tracked, tuple(back)), size)


def into_out(found: SourceLayout, grid: Grid, is_layout: bool, metadata: tuple[bytes, ...], strict: bool) -> Routes:
    """`metadata` describes the `out` of each of the grid's ranks, or is empty. Raises `MisfitError`."""
    if routes := _known.get(key := (found, grid, is_layout, metadata, strict)):
        return routes
    texts = {rank: text for rank, text in zip(grid.ranks, metadata, strict=True) if text}
    if not texts or (is_layout and len(texts) < len(grid.ranks)):
        problem = "all the ranks of a Layout pass out=, or none" if is_layout else "dst must be a Layout without out="
        raise MisfitError(problem, {rank: "passed out" if rank in texts else "passed no out" for rank in grid.ranks})
    columns = shard_metadata.read_values(texts, "out", must_match=False, must_merge=False)
    if strict:
        _compare_keys(found, columns)
    places, there, written = [], [], set[tuple[tuple[int, ...], str]]()
    for place, column in columns.items():
        if place not in found.columns:
            continue
        source, pieces = found.sources.get(place), pieces_in(column)
        try:
            if (source or pieces) and OTHER in (*column.values(), *found.columns[place].values()):
                raise ValueError("it is a tensor on one side only")
            if source and pieces:
                places.append(place)
                there.append(_route_into(source, pieces, grid if is_layout else None, place, written))
        except ValueError as error:
            reraise_if_from_handler(error)
            had = _side_by_side({"the value is": by_rank(found.columns[place]), "out is": by_rank(column)})
            raise MisfitError(f"out does not fit: {error}{at('out', place)}", had) from None
    size = found.size + sum(map(len, metadata)) + BYTES_PER_LEAF * len(there)
    size += tiling.size_of(each.target for each in there)
    return _known.put(key, Routes(places, tuple(there), size), size)


def _is_tied(found: SourceLayout, place: str, twin: str) -> bool:
    """Whether the same ranks have both, and each has one tensor for the two."""
    expected = {ranks: each._replace(tied_to=twin) for ranks, each in pieces_in(found.columns[twin]).items()}
    return pieces_in(found.columns[place]) == expected


def _route_into(
    source: Source,
    pieces: Mapping[tuple[int, ...], Piece],
    layout: Grid | None,
    place: str,
    written: set[tuple[tuple[int, ...], str]],
) -> Route:
    """`written` has the tensors that earlier routes fill, by their ranks and first place. A tied one is filled once."""
    shape, parts = boxes.shape_of(source.tiling.box), []
    for spread, held in spreads(pieces, layout).items():
        if not layout and (others := {piece.shape for piece in held.values()} - {shape}):
            raise ValueError(f"the source has the shape {list(shape)}, not {list(min(others))}")
        whole_replicas(spread, shape, holders(held), "dst")
        target = tiling.from_whole(*spread, shape)
        for ranks, piece in held.items():
            for rank in ranks if layout else ():
                if piece.shape != (own := boxes.shape_of(target.held[rank])):
                    raise ValueError(f"rank {rank}'s piece of the shape {list(shape)} has the shape {list(own)}")
            if (tensor := (ranks, piece.tied_to or place)) not in written:
                written.add(tensor)
                parts.append((target, frozenset(ranks)))
    # Between kinds of device the data crosses as host data, which every rank can take.
    kind = source.piece.kind if all(each.kind == source.piece.kind for each in pieces.values()) else "cpu"
    target = tiling.union(tuple(parts)) if parts else tiling.Tiling(source.tiling.box, {})
    return Route(kind, tensors.DTYPES[source.piece.dtype], source.tiling, target)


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
