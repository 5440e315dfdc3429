"""From one layout of a value to another.

The opening tells everyone the source's shapes, and brings the value's structure from its first rank.
If a function places the destination, a second one tells everyone what it said.

A small move is then done in one round if it is like the last between those layouts: each rank sends its data
with the opening on that guess, and it counts if all have guessed right.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._base.errors import summarize
from .._lanes.lane import LEAVES_RECORDED
from .._lanes.watch import Watch
from .._layouts.placements import Grid, Partial, Placements, Replicate
from .._layouts.schedule import Route
from .._values import tensors
from .._values.decoding import Arrival
from .._values.encoding import encode
from .._values.nest import Nest, Path
from .._values.parcel import Body, Parcel
from . import survey
from .link import Link
from .mismatch import mismatch
from .opening import NO_PARCEL, Opening
from .operation import Operation
from .relocation import messages_in_advance, relocate

Placer = Callable[[Path, int], Placements]

_GUESS = b"guess"  # no skeleton's head starts so
_Memory = list[tuple[bytes, tuple[Route, ...]]]


class Side(NamedTuple):
    """A layout, checked."""

    grid: Grid
    placements: Placements | Placer

    def place(self, path: Path, ndim: int) -> Placements:
        if not callable(self.placements):
            return self.placements
        return self.placements(path, ndim) if ndim else (Replicate(),) * len(self.grid.shape)

    def __str__(self) -> str:
        placements = "a function says" if callable(self.placements) else survey.show(self.placements)
        return f"{self.grid.nested()} as {placements}"


class Redistribution(Operation):
    is_differentiable = True
    _unreadable: Exception | None = None

    def __init__(self, value: Any, src: Side, dst: Side, grad: Side | None, me: int, *, allow_pickle: bool) -> None:
        self._src, self._dst, self._grad, self._me = src, dst, grad, me
        self._allow_pickle = allow_pickle
        self.terms = {"src": str(src), "dst": str(dst)} | ({"grad": str(grad)} if grad else {})
        self._has_function = callable(dst.placements) or callable((grad or dst).placements)
        if not callable(dst.placements):
            _refuse_partial(dst.placements)
        # Outside the source a value may be an earlier call's empty result, through which backward has to pass.
        nest = Nest(value)
        self.is_source = me in src.grid.ranks
        self.inputs = [each for each in nest.each(_input) if each is not None]
        self._nest = nest if self.is_source else None
        self._note, self._skeleton = b"", NO_PARCEL
        if self.is_source:
            self._describe(nest)

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        first = watch.call.ranks.index(self._src.grid.ranks[0])
        pieces = [tensors.plain(each) for each in self.inputs]
        # Each placement is in the terms or in a note, unless a function says it after the opening.
        may_guess = not (self._skeleton.head or self._has_function)
        memory = _memory(self._me, self._note, *self.terms.values())
        guess = _guessed_parcels(link, memory, pieces) if may_guess else None
        opening = Opening(link, guess or [self._skeleton if link.me == first else NO_PARCEL] * link.size, self._note)
        self._receive_skeleton(link, opening, first)
        notes = dict(zip(watch.call.ranks, opening.notes, strict=True))
        try:
            found = survey.survey(self._src.grid, tuple(notes[rank] for rank in self._src.grid.ranks))
            there, self.back = survey.routes(found, self._dst.grid, self._wishes(link, found))
        except survey.MisfitError as misfit:
            where = "" if misfit.leaf is None or self._frame.is_leaf else f" (at {self._frame.place(misfit.leaf)})"
            had = [misfit.had.get(rank, "") for rank in watch.call.ranks]
            raise mismatch(watch.call, f"{misfit.problem}{where}", had) from None
        self._sources = found.sources
        memory[:] = [(_GUESS + found.digest, there)]
        self._results = relocate(
            link, there, pieces, opening if set(opening.heads) == {_GUESS + found.digest} else None
        )
        self.tracked, self.there = found.tracked, tuple(there[index] for index in found.tracked)
        self.outputs = [self._results[index] for index in found.tracked]

    def result(self) -> Any:
        if self._unreadable:
            raise self._unreadable
        leaves = list(self._frame.leaves)
        for source, result in zip(self._sources, self._results, strict=True):
            leaves[source.leaf] = result
        return (self._nest or self._frame).rebuild(leaves)

    def _describe(self, nest: Nest) -> None:
        is_tensor = [isinstance(leaf, torch.Tensor) for leaf in nest.leaves]
        leaves = list(zip(nest.leaves, is_tensor, nest.paths(), strict=True))
        self._note = survey.describe_holding(
            nest, [self._src.place(path, leaf.ndim) if wanted else None for leaf, wanted, path in leaves]
        )
        self.leaves, self.leaf_count = [tensors.spec(each) for each in self.inputs[:LEAVES_RECORDED]], len(self.inputs)
        all_know_it = all(is_tensor) and (nest.is_leaf or set(self._dst.grid.ranks) <= set(self._src.grid.ranks))
        if not all_know_it:
            skeleton = nest.rebuild(None if wanted else leaf for leaf, wanted, _ in leaves)
            self._skeleton = encode(skeleton, allow_pickle=self._allow_pickle)

    def _receive_skeleton(self, link: Link, opening: Opening, first: int) -> None:
        """The value with None for its tensors. Without one, it is a lone tensor or like this rank's own."""
        if not opening.heads[first] or opening.heads[first].startswith(_GUESS):
            self._frame = self._nest or Nest(None)
            return
        arrival = Arrival(opening.heads[first], opening.most_bytes_from(first), link.accelerator)
        opening.deliver([arrival.body if each == first else NO_PARCEL.body for each in range(link.size)], first)
        if link.me == first:
            arrival.body.copy_from(self._skeleton.body)
        try:
            self._frame = Nest(arrival.value(allow_pickle=self._allow_pickle, records=self._skeleton.records))
        except Exception as error:  # this rank's own affair, once it has done its part
            self._frame, self._unreadable = Nest(None), error

    def _wishes(self, link: Link, found: survey.Survey) -> tuple[survey.Wish, ...]:
        if not self._has_function:
            return ((self._dst.place((), 0), (self._grad or self._dst).place((), 0)),) * len(found.sources)
        note = survey.describe_wishes(self._own_wishes(found)) if self._me in self._dst.grid.ranks else b""
        notes = zip(link.watch.call.ranks, Opening(link, note=note).notes, strict=True)
        return survey.agreed_wishes(found, {rank: note for rank, note in notes if note})

    def _own_wishes(self, found: survey.Survey) -> Sequence[survey.Wish] | str:
        if self._unreadable:
            return summarize(self._unreadable)
        paths, wishes = self._frame.paths(), []
        try:
            for source in found.sources:
                leaf = (paths[source.leaf], len(source.tiling.box))
                wanted = _refuse_partial(self._dst.place(*leaf))
                wishes.append((wanted, self._grad.place(*leaf) if self._grad else wanted))
        except Exception as error:
            return summarize(error)
        return wishes


@functools.lru_cache(32)
def _memory(*call: object) -> _Memory:
    """Holds the head and routes of the last such call, if there was one."""
    return []


def _guessed_parcels(link: Link, memory: _Memory, pieces: Sequence[torch.Tensor]) -> list[Parcel] | None:
    for head, routes in memory.copy():
        if messages := messages_in_advance(link, routes, pieces):
            return [Parcel(head, Body([message], [])) for message in messages]
    return None


def _input(leaf: Any) -> torch.Tensor | None:
    return tensors.tracked_or_plain(leaf) if isinstance(leaf, torch.Tensor) else None


def _refuse_partial(placements: Placements) -> Placements:
    if Partial() in placements:
        raise ValueError("Partial describes a source or a gradient; a destination takes Shard or Replicate")
    return placements
