"""How a communicator is identified, and how a caller's list of ranks maps onto one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._cache import cached
from .._transport.backend import Members


class CommunicatorId(NamedTuple):
    """Communicators with different ids share nothing: no connection, no order of calls, no store key."""

    members: Members
    context: str = ""  # separates users of the same members, such as two `dist.new_group`s

    def name(self, group_name: str, epoch: str) -> str:
        """The communicator's name in the store and in traces.

        `group_name` is the name of its sorted members. `epoch` tells it from the broken ones that it has replaced.
        """
        return "-".join(filter(None, (group_name, self.context, epoch and f"epoch{epoch}")))


@dataclass(frozen=True, eq=False, slots=True)
class ResolvedGroup:
    """A list of ranks as this rank sees it. A position is an index into `ranks`."""

    ranks: tuple[int, ...]  # in the caller's order
    id: CommunicatorId
    position: int | None  # of this rank; None if it is not a member
    order: Sequence[int] | None  # the position of each of the sorted members; None if `ranks` is sorted


@cached(lambda ranks, *_: 128 * len(ranks))
def resolve(ranks: tuple[int, ...], context: str, rank: int) -> ResolvedGroup:
    members = tuple(sorted(ranks))
    order = None if ranks == members else sorted(range(len(ranks)), key=ranks.__getitem__)
    return ResolvedGroup(ranks, CommunicatorId(members, context), ranks.index(rank) if rank in ranks else None, order)
