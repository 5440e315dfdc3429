"""What the ranks of a redistribution tell each other about their values."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from .._cache import cached
from .._collectives.mismatch import shorten
from .._errors import read_json
from .._signals import reraise_if_from_handler
from .._values import placements
from .._values.placements import Grid, Placements, WrittenPlacement, show
from .boxes import Shape
from .places import Places

NONE, OTHER = "None", "no tensor"
"""The descriptions of leaves that are not tensors."""

_WrittenPiece = tuple[str, str, list[int], bool, int, str | None]  # the int is an index into the spreads
_WrittenSpread = tuple[tuple[list[int], list[int]] | None, list[WrittenPlacement]]
_ValueMetadata = tuple[str, dict[str, str], list[_WrittenSpread], dict[str, _WrittenPiece | str]]
_TargetMetadata = list[tuple[list[WrittenPlacement], list[WrittenPlacement]]] | str

Target = tuple[Placements, Placements]
"""The placements of a tensor on the destination, and those of its gradient."""


class MisfitError(Exception):
    """Becomes a `MismatchError`. `had` says what each rank passed."""

    def __init__(self, problem: str, had: Mapping[int, str]) -> None:
        self.problem, self.had = problem, had


class Piece(NamedTuple):
    """A tensor as one rank holds it. Under a `Layout` the shape is the local one, and otherwise the whole tensor's."""

    kind: str
    dtype: str
    shape: Shape
    is_tracked: bool
    grid: Grid | None  # a DTensor's own
    placements: Placements  # none for a plain tensor in a plain group
    tied_to: str | None  # the first place at which the rank has the same tensor

    def __str__(self) -> str:
        mesh = f" on {self.grid.nested()}" if self.grid else ""
        placed = f" as {show(self.placements)}" if self.placements else ""
        return f"{self.kind} {self.dtype}{list(self.shape)}{mesh}{placed}".removeprefix("cpu ")


Column = Mapping[tuple[int, ...], Piece | str]
"""What is at one place, by the ranks that have it. Ranks whose whole values look alike share an entry."""


def describe_value(places: Places, leaves: Sequence[Piece | str]) -> bytes:
    spreads: dict[tuple[Grid | None, Placements], int] = {}
    written = {
        place: leaf
        if isinstance(leaf, str)
        else (*leaf[:4], spreads.setdefault((leaf.grid, leaf.placements), len(spreads)), leaf.tied_to)
        for place, leaf in zip(places.leaves, leaves, strict=True)
    }
    table = [(grid, placements.write(each)) for grid, each in spreads]
    return msgspec.json.encode([places.outline, places.containers, table, written])


def read_values(metadata: Mapping[int, bytes], what: str, *, must_match: bool, must_merge: bool) -> dict[str, Column]:
    """The leaves of these ranks' values, by place. Raises `MisfitError`.

    With `must_match` the values need one structure. With `must_merge` only their dicts may differ, in their keys.
    """
    alike: dict[bytes, list[int]] = {}
    for rank, text in metadata.items():
        alike.setdefault(text, []).append(rank)
    outlines: dict[tuple[int, ...], str] = {}
    columns: dict[str, dict[tuple[int, ...], Piece | str]] = {}
    containers: dict[str, dict[tuple[int, ...], str]] = {}
    for text, listed in alike.items():
        ranks = tuple(listed)
        outlines[ranks], kinds, table, leaves = read_json(text, _ValueMetadata, "a rank's pieces")
        spreads = [(grid and Grid(*map(tuple, grid)), placements.read(each)) for grid, each in table]
        for place, kind in kinds.items():
            containers.setdefault(place, {})[ranks] = kind
        for place, leaf in leaves.items():
            if not isinstance(leaf, str):
                kind, dtype, shape, is_tracked, spread, tied_to = leaf
                grid, placed = spreads[spread]
                leaf = Piece(kind, dtype, tuple(shape), is_tracked, grid, placed, tied_to)
            columns.setdefault(place, {})[ranks] = leaf
    if must_match:
        if len(set(outlines.values())) > 1:
            shown = dict(zip(outlines, shorten([*outlines.values()]), strict=True))
            raise MisfitError("the values differ in structure", by_rank(shown))
        return dict(columns)
    for place, found in containers.items():
        found |= {ranks: str(leaf) for ranks, leaf in columns.get(place, {}).items() if leaf != NONE}
        if must_merge and len(set(found.values())) > 1:
            raise MisfitError(f"only dicts can be merged, and the values differ at {what}{place}", by_rank(found))
    # None stands for whatever a rank lacks: the whole value, or a part that others have.
    return {
        place: column
        for place, column in columns.items()
        if set(column.values()) != {NONE} or (place and place not in containers)
    }


def pieces_in(column: Column) -> dict[tuple[int, ...], Piece]:
    return {ranks: leaf for ranks, leaf in column.items() if isinstance(leaf, Piece)}


def by_rank(column: Column) -> dict[int, str]:
    return {rank: str(leaf) for ranks, leaf in column.items() for rank in ranks}


def at(what: str, place: str) -> str:
    return f" (at {what}{place})" if place else ""


@contextmanager
def blaming(place: str, column: Column) -> Iterator[None]:
    """Turns a refusal of the source's leaf at `place` into a `MisfitError`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        reraise_if_from_handler(error)
        had = {rank: OTHER if text == NONE else text for rank, text in by_rank(column).items()}
        raise MisfitError(f"{error}{at('value', place)}", had) from None


def describe_targets(targets: Sequence[Target] | str) -> bytes:
    """A destination rank's metadata: the placements that its function gave, or the error that it raised."""
    return json.dumps(
        targets if isinstance(targets, str) else [list(map(placements.write, w)) for w in targets]
    ).encode()


def agreed_targets(places: Sequence[str], metadata: Mapping[int, bytes]) -> tuple[Target, ...]:
    """The placements that all destination ranks state in their metadata. Raises `MisfitError` if they differ."""
    stated = {rank: _read_targets(text) for rank, text in metadata.items()}
    if refusals := {rank: f"raised {each}" for rank, each in stated.items() if isinstance(each, str)}:
        raise MisfitError("the placements that a function gave were refused", refusals)
    lists = {rank: each for rank, each in stated.items() if not isinstance(each, str)}
    for place, column in zip(places, zip(*lists.values(), strict=True), strict=True):
        if len(set(column)) > 1:
            had = {rank: f"wants {show(a)}, with grad={show(b)}" for rank, (a, b) in zip(lists, column, strict=True)}
            raise MisfitError(f"the ranks disagree on the placements{at('value', place)}", had)
    return next(iter(lists.values()))


@cached(lambda text: 40 * len(text))
def _read_targets(text: bytes) -> tuple[Target, ...] | str:
    written = read_json(text, _TargetMetadata, "a rank's placements")
    return written if isinstance(written, str) else tuple((placements.read(a), placements.read(b)) for a, b in written)
