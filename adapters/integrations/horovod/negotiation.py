"""Finding out which operations every rank of a process set has submitted.

In each round, every rank tells all the others what it has submitted since the last one. So all ranks keep the same
table, and take the same operations out of it in the same order, without a leader.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ..._collectives.channel import Channel
from ..._collectives.handshake import Handshake
from ..._collectives.mismatch import shorten
from ..._communicator.operation import CallContext, Operation
from ..._communicator.watchdog import InspectWait
from ..._errors import GroupBrokenError, MalformedError, MismatchError, name_ranks
from .requests import Allreduce, Barrier, Description, Request

JOIN = "join()"
"""The key of `join`. A key is what operations match by: `allreduce "loss"`, or `unnamed operation 3`."""


class Entry(msgspec.Struct, array_like=True):
    key: str
    description: Description
    site: str
    turn: int  # for `join`: larger on a rank that has called it later
    is_late: bool  # for a gradient: submitted by the optimizer's `synchronize`, since backward had not completed it

    @classmethod
    def of(cls, key: str, request: Request, site: str) -> Entry:
        return cls(key, request.description, site, request.turn, request.is_late)


class Announcement(msgspec.Struct, array_like=True):
    entries: list[Entry]
    is_blocked: bool  # whether the program is waiting for an operation of this process set


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Announcement).decode


class Round(Operation):
    def __init__(self, announcement: Announcement, inspect_wait: InspectWait) -> None:
        self._own, self._inspect_wait = _encode(announcement), inspect_wait
        self.inspect_wait = inspect_wait

    def communicate(self, context: CallContext) -> None:
        self._inspect_wait(
            context.call, context.watchdog
        )  # ranks that wait for different names end every round at once
        self._everyones = Handshake(Channel(context), metadata=self._own).metadata

    def result(self) -> list[Announcement]:
        try:
            return [*map(_decode, self._everyones)]
        except msgspec.DecodeError as error:
            raise MalformedError(f"a rank's list of operations is malformed ({error})") from None


class Match(NamedTuple):
    """An operation that every rank has submitted, except those that have joined."""

    key: str
    entries: dict[int, Entry]  # by world rank, in the order of submission
    joined: list[int]

    @property
    def description(self) -> Description:
        return next(iter(self.entries.values())).description

    @property
    def last_rank(self) -> int:
        return max(reversed(self.entries), key=lambda rank: self.entries[rank].turn)

    def problem(self) -> MismatchError | None:
        description = self.description
        if any(entry.description != description for entry in self.entries.values()):
            ranks, by_line = sorted(self.entries), dict[str, list[int]]()
            for rank, text in zip(ranks, shorten([str(self.entries[r].description) for r in ranks]), strict=True):
                by_line.setdefault(f"{text}, at {self.entries[rank].site}", []).append(rank)
            listing = "".join(f"\n  {name_ranks(alike)}: {line}" for line, alike in by_line.items())
            return MismatchError(f"the ranks disagree.{listing}\nMake them agree. The process set is still usable.")
        if self.joined and description.kind not in (Allreduce.kind, Barrier.kind):
            return MismatchError(f"join() has been called on {name_ranks(self.joined)}, so only allreduce can run.")
        return None


class Table:
    """The operations that some ranks have submitted, and others have not yet."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._entries: dict[str, dict[int, Entry]] = {}

    def update(self, announcements: Sequence[Announcement]) -> list[Match]:
        """Add a round's announcements, and take out what is complete. `join` comes last."""
        touched: dict[str, None] = {}
        for rank, announcement in zip(self._ranks, announcements, strict=True):
            for entry in announcement.entries:
                self._entries.setdefault(entry.key, {})[rank] = entry
                touched[entry.key] = None
        candidates = sorted(self._entries, key=JOIN.__eq__) if JOIN in touched else touched
        return [self._take(key) for key in candidates if not self.lacking(key)]

    def lacking(self, key: str) -> list[int]:
        submitted, joined = self._entries.get(key, ()), self._entries.get(JOIN, ())
        return [rank for rank in self._ranks if rank not in submitted and rank not in joined]

    def _take(self, key: str) -> Match:
        entries = self._entries.pop(key)
        return Match(key, entries, [] if len(entries) == len(self._ranks) else sorted({*self._ranks} - {*entries}))


def broken_by(failure: BaseException) -> GroupBrokenError:
    return GroupBrokenError(f"the process set is broken until hvd.shutdown(), because {failure}")
