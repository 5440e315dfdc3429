"""The collectives that only move values: broadcast, gathers, scatter and all_to_all."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from .._lanes.watch import Watch
from .._values.decoding import Arrival
from .._values.encoding import encode
from .._values.parcel import Parcel
from .concatenation import Join
from .link import Link
from .opening import NO_PARCEL, Opening
from .operation import Operation


class Move(Operation):
    """Sends each member its parcel. A rank's own goes the same way, so no result aliases an input."""

    def __init__(self, parcels: Sequence[Parcel], *, allow_pickle: bool) -> None:
        self._parcels = parcels
        self.leaves = [spec for parcel in {id(each): each for each in parcels}.values() for spec in parcel.specs]
        self.leaf_count = len(self.leaves)
        self._allow_pickle = allow_pickle
        self._records = {name: record for parcel in parcels for name, record in parcel.records.items()}
        self._only_sender: int | None = None

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        opening = self._open(link)
        self._arrivals = [
            Arrival(head, opening.most_bytes_from(member), link.accelerator) if head else None
            for member, head in enumerate(opening.heads)
        ]
        sinks = [arrival.body if arrival else NO_PARCEL.body for arrival in self._arrivals]
        opening.deliver(sinks, self._only_sender)
        for sources, own_sinks in zip(self._parcels[link.me].body, sinks[link.me], strict=True):
            for source, sink in zip(sources, own_sinks, strict=True):
                sink.copy_(source)

    def result(self) -> Any:
        """The values that arrived, in group order."""
        return [each.value(allow_pickle=self._allow_pickle, records=self._records) for each in self._arrivals if each]

    def _open(self, link: Link) -> Opening:
        return Opening(link, self._parcels)


class AllToAll(Move):
    def __init__(self, values: Any, ranks: Sequence[int], *, allow_pickle: bool) -> None:
        super().__init__(_one_for_each(values, len(ranks), allow_pickle), allow_pickle=allow_pickle)


class Scatter(Move):
    def __init__(self, values: Any, ranks: Sequence[int], root: int, sends: bool, *, allow_pickle: bool) -> None:
        parcels = _one_for_each(values, len(ranks), allow_pickle) if sends else [NO_PARCEL] * len(ranks)
        super().__init__(parcels, allow_pickle=allow_pickle)

    def result(self) -> Any:
        return super().result()[0]


class Broadcast(Move):
    def __init__(self, value: Any, ranks: Sequence[int], root: int, sends: bool, *, allow_pickle: bool) -> None:
        parcel = encode(value, allow_pickle=allow_pickle) if sends else NO_PARCEL
        super().__init__([parcel] * len(ranks), allow_pickle=allow_pickle)
        self._only_sender = root

    def result(self) -> Any:
        return super().result()[0]


class Gather(Move):
    """To the member at position `root`, or to all."""

    def __init__(self, value: Any, ranks: Sequence[int], root: int | None, dim: Any, *, allow_pickle: bool) -> None:
        self._join = None if dim is None else Join(value, dim)
        parcel = encode(value, allow_pickle=allow_pickle)
        self.terms = {"dim": str(self._join.dim if self._join else None)}
        parcels = [parcel if root in (None, member) else NO_PARCEL for member in range(len(ranks))]
        super().__init__(parcels, allow_pickle=allow_pickle)

    def result(self) -> Any:
        values = super().result()
        if not values:
            return None
        return self._join.apply(values) if self._join else values

    def _open(self, link: Link) -> Opening:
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
    return [encode(value, allow_pickle=allow_pickle) for value in listed]
