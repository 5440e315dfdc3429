"""The collectives that only move values: broadcast, gathers, scatter and all_to_all."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import accumulate
from typing import Any

import torch

from .._base import devices
from .._base.buffers import blank
from .._lanes.watch import Watch
from .._values.decoding import Arrival, lone_tensor
from .._values.encoding import encode
from .._values.nest import Nest
from .._values.parcel import Parcel
from .announcement import Announcement
from .concatenation import Join
from .link import Link
from .opening import NO_PARCEL, Opening
from .operation import Operation

_TRACKS = b"tracks"


class Move(Operation):
    """Sends each member its parcel. A rank's own goes the same way, so no result aliases an input."""

    is_differentiable = True
    _only_sender: int | None = None
    _alike = False

    def __init__(self, parcels: Sequence[Parcel], *, allow_pickle: bool) -> None:
        self._parcels = parcels
        self._distinct = {id(each): each for each in parcels}.values()
        self.leaves = [spec for parcel in self._distinct for spec in parcel.specs]
        self.leaf_count = len(self.leaves)
        self.inputs = [tensor for parcel in self._distinct for tensor in parcel.tracked]
        self.sends_tracked = bool(self.inputs)
        self._allow_pickle = allow_pickle
        self._records = {name: record for parcel in self._distinct for name, record in parcel.records.items()}

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        opening = self._open(link)
        heads = zip(opening.heads, self._places(link, opening), strict=True)
        self._arrivals = [
            Arrival(head, opening.most_bytes_from(member), link.accelerator, place) if head else None
            for member, (head, place) in enumerate(heads)
        ]
        sinks = [arrival.body if arrival else NO_PARCEL.body for arrival in self._arrivals]
        opening.deliver(sinks, self._only_sender, alike=self._alike)
        sinks[link.me].copy_from(self._parcels[link.me].body)
        self.outputs = [tensor for arrival in self._arrivals if arrival for tensor in arrival.tracked]
        if not self.outputs and _TRACKS in opening.notes:
            # The others' backward will need this member, which needs something to run it from.
            self.outputs = [tensor for arrival in self._arrivals if arrival for tensor in arrival.differentiable()]

    @property
    def tracked_from(self) -> list[int]:
        """How many of the outputs came from each member."""
        return [len(arrival.tracked) if arrival else 0 for arrival in self._arrivals]

    @property
    def first_input_for(self) -> list[int]:
        """Where those inputs start that went to each member."""
        counts = [len(parcel.tracked) for parcel in self._distinct]
        starts = dict(zip(map(id, self._distinct), accumulate(counts, initial=0), strict=False))
        return [starts[id(parcel)] for parcel in self._parcels]

    def result(self) -> Any:
        """The values that arrived, in group order."""
        return [each.value(allow_pickle=self._allow_pickle, records=self._records) for each in self._arrivals if each]

    def _places(self, link: Link, opening: Opening | Announcement) -> Sequence[torch.Tensor | None]:
        return [None] * link.size

    def _open(self, link: Link) -> Opening | Announcement:
        if link.is_large and self._only_sender is not None:
            return Announcement(link, self._parcels[link.me], self._only_sender)
        return Opening(link, self._parcels, _TRACKS if self.sends_tracked else b"")


class AllToAll(Move):
    def __init__(self, values: Any, ranks: Sequence[int], *, allow_pickle: bool) -> None:
        super().__init__(_one_for_each(values, len(ranks), allow_pickle), allow_pickle=allow_pickle)


class Scatter(Move):
    def __init__(self, values: Any, ranks: Sequence[int], sends: bool, *, allow_pickle: bool) -> None:
        parcels = _one_for_each(values, len(ranks), allow_pickle) if sends else [NO_PARCEL] * len(ranks)
        super().__init__(parcels, allow_pickle=allow_pickle)
        if not sends:
            self.inputs = _unsent(values)

    def result(self) -> Any:
        return super().result()[0]


class Broadcast(Move):
    def __init__(self, value: Any, ranks: Sequence[int], root: int, sends: bool, *, allow_pickle: bool) -> None:
        parcel = _encode(value, allow_pickle) if sends else NO_PARCEL
        super().__init__([parcel] * len(ranks), allow_pickle=allow_pickle)
        self._only_sender = root
        if not sends:
            self.inputs = _unsent(value)

    def result(self) -> Any:
        return super().result()[0]


class Gather(Move):
    """To the member at position `root`, or to all."""

    def __init__(self, value: Any, ranks: Sequence[int], root: int | None, dim: Any, *, allow_pickle: bool) -> None:
        self._join = None if dim is None else Join(value, dim)
        self._joined: torch.Tensor | None = None
        self.root, self._alike = root, root is None
        parcel = _encode(value, allow_pickle)
        self.terms = {"dim": str(self._join.dim if self._join else None)}
        parcels = [parcel if root in (None, member) else NO_PARCEL for member in range(len(ranks))]
        super().__init__(parcels, allow_pickle=allow_pickle)

    def result(self) -> Any:
        if self._joined is not None:
            return self._joined
        values = super().result() or None
        return values if self.outputs or not values else self.finish(values)

    def finish(self, result: Any) -> Any:
        return self._join.apply(result) if self._join else result

    def _places(self, link: Link, opening: Opening | Announcement) -> Sequence[torch.Tensor | None]:
        """Lone tensors that are joined end to end arrive where they belong."""
        if self._join and all(opening.heads):
            found = [lone_tensor(head, opening.most_bytes_from(member)) for member, head in enumerate(opening.heads)]
            shapes = [each[2] for each in found if each and self._join.is_end_to_end(each[2])]
            if found[0] and len(shapes) == link.size:
                (kind, dtype, _), lengths = found[0], [shape[0] for shape in shapes]
                self._joined = blank([sum(lengths), *shapes[0][1:]], dtype, devices.home(kind, link.accelerator))
                return self._joined.split_with_sizes(lengths)
        return super()._places(link, opening)

    def _open(self, link: Link) -> Opening | Announcement:
        if self._join is None:
            return super()._open(link)
        opening = Opening(link, self._parcels, self._join.note)
        self._join.check(link.watch.call, opening.notes)
        return opening


def _one_for_each(values: Any, count: int, allow_pickle: bool) -> list[Parcel]:
    unordered = isinstance(values, str | bytes | Mapping | Set)
    if unordered or not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0:
        raise TypeError(f"values must be a list with one value for each member, got a {type(values).__name__}")
    listed = list(values)
    if len(listed) != count:
        raise ValueError(f"values must hold {count} values, one for each member, got {len(listed)}")
    return [_encode(value, allow_pickle) for value in listed]


def _unsent(value: Any) -> list[torch.Tensor]:
    """What only the root had to pass is still an input: backward must go on to the calls that made it."""
    try:
        leaves = Nest(value).leaves if value is not None and torch.is_grad_enabled() else []
    except TypeError:  # too deep a nest
        return []
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def _encode(value: Any, allow_pickle: bool) -> Parcel:
    return encode(value, allow_pickle=allow_pickle, track=torch.is_grad_enabled())
