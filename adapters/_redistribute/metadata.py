"""What the ranks of a redistribution tell each other about their values."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from .._communicator.mismatch import shorten
from .._errors import read_json
from .._values import placements
from .._values.placements import Grid, Placements, WrittenPlacement, show
from .places import Places
from .tiling import Shape

# The descriptions of leaves that are not tensors.
NONE = "None"
OTHER = "no tensor"

_WrittenPiece = tuple[str, str, list[int], bool, int, str | None]  # the int is an index into the shardings
_WrittenSharding = tuple[tuple[list[int], list[int]] | None, list[WrittenPlacement]]
_ValueMetadata = tuple[str, dict[str, str], list[_WrittenSharding], dict[str, _WrittenPiece | str]]
_TargetMetadata = list[tuple[list[WrittenPlacement], list[WrittenPlacement]]] | str

Target = tuple[Placements, Placements]
"""The placements of a tensor on the destination, and those of its gradient."""


class MisfitError(Exception):
    """Becomes a `MismatchError`. `had` says what each rank passed."""

    def __init__(self, problem: str, had: Mapping[int, str]) -> None:
        self.problem = problem
        self.had = had


class Piece(NamedTuple):
    """A tensor as one rank holds it. Under a `Layout` the shape is the local one, and otherwise the whole tensor's."""

    kind: str
    dtype: str
    shape: Shape
    is_tracked: bool
    grid: Grid | None  # a DTensor's own
    placements: Placements  # none for a plain tensor in a plain group
    tied_to: str | None  # the first place at which the rank has the same tensor
    ranks: tuple[int, ...] = ()  # once it has been read: the ranks that describe it so

    def __str__(self) -> str:
        mesh = f" on {self.grid.nested()}" if self.grid else ""
        placed = f" as {show(self.placements)}" if self.placements else ""
        return f"{self.kind} {self.dtype}{list(self.shape)}{mesh}{placed}".removeprefix("cpu ")


Column = Mapping[tuple[int, ...], Piece | str]
"""What is at one place, by the ranks that have it. Ranks whose whole values look alike share an entry."""


def describe_value(places: Places, leaves: Sequence[Piece | str]) -> bytes:
    shardings: dict[tuple[Grid | None, Placements], int] = {}
    written = {
        place: leaf
        if isinstance(leaf, str)
        else (*leaf[:4], shardings.setdefault((leaf.grid, leaf.placements), len(shardings)), leaf.tied_to)
        for place, leaf in zip(places.leaves, leaves, strict=True)
    }
    table = [(grid, placements.write(each)) for grid, each in shardings]
    return msgspec.json.encode([places.outline, places.containers, table, written])


def read_values(
    metadata: Mapping[int, bytes], what: str, *, must_match: bool, must_merge: bool
) -> Mapping[str, Column]:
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
        shardings = [(grid and Grid(*map(tuple, grid)), placements.read(each)) for grid, each in table]
        for place, kind in kinds.items():
            containers.setdefault(place, {})[ranks] = kind
        for place, leaf in leaves.items():
            if not isinstance(leaf, str):
                kind, dtype, shape, is_tracked, sharding, tied_to = leaf
                grid, placed = shardings[sharding]
                leaf = Piece(kind, dtype, tuple(shape), is_tracked, grid, placed, tied_to, ranks)
            columns.setdefault(place, {})[ranks] = leaf
    if must_match:
        if len(set(outlines.values())) > 1:
            shown = dict(zip(outlines, shorten([*outlines.values()]), strict=True))
            raise MisfitError("the values differ in structure", by_rank(shown))
        return columns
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


def pieces_in(column: Column) -> tuple[Piece, ...]:
    return tuple(leaf for leaf in column.values() if isinstance(leaf, Piece))


def by_rank(column: Column) -> dict[int, str]:
    return {rank: str(leaf) for ranks, leaf in column.items() for rank in ranks}


def at(what: str, place: str) -> str:
    return f" (at {what}{place})" if place else ""


def describe_targets(targets: Sequence[Target] | str) -> bytes:
    """A destination rank's metadata: the placements that its function gave, or the error that it raised."""
    written = targets if isinstance(targets, str) else [[*map(placements.write, each)] for each in targets]
    return json.dumps(written).encode()


def agreed_targets(places: Sequence[str], metadata: Mapping[int, bytes]) -> list[Target]:
    """The placements that all destination ranks state in their metadata. Raises `MisfitError` if they differ."""
    written = {text: read_json(text, _TargetMetadata, "a rank's placements") for text in {*metadata.values()}}
    if refusals := {rank: f"raised {written[text]}" for rank, text in metadata.items() if type(written[text]) is str}:
        raise MisfitError("the placements that a function gave were refused", refusals)
    stated = {text: [(placements.read(a), placements.read(b)) for a, b in each] for text, each in written.items()}
    for index, place in enumerate(places):
        if len({each[index] for each in stated.values()}) > 1:
            column = {rank: stated[text][index] for rank, text in metadata.items()}
            had = {rank: f"wants {show(wanted)}, with grad={show(grad)}" for rank, (wanted, grad) in column.items()}
            raise MisfitError(f"the ranks disagree on the placements{at('value', place)}", had)
    return next(iter(stated.values()))
