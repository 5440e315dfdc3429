"""How the members of a group decide, through the store, which of them go on."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence

import msgspec

from .._transport.backend import Members
from .._waiting import Deadline
from .store import Store, peek

Pair = tuple[Members, str]
"""A pair's members and context."""


class CheckIn(msgspec.Struct):
    broken_pairs: Sequence[Pair]
    busy_groups: Sequence[Members]  # with pending calls, which the other members may never make


class Decision(msgspec.Struct):
    survivors: Members
    late: Sequence[int]  # left out, though not known to have gone
    epoch: str  # random; it goes into the name of each communicator that is replaced
    replaces_group: bool  # False if the survivors are a smaller group, whose communicator is idle and not broken
    pairs: Sequence[Pair]  # the broken ones among the survivors


class RollCall:
    """Members check in until none is missing or a deadline passes. Any of them then proposes, and the first wins.

    It has no leader, and no step relies on the same rank making another, so a rank may be killed at any point.
    """

    def __init__(
        self,
        name: str,
        members: Members,
        rank: int,
        check_in: CheckIn,
        is_broken: Callable[[Store, Members], bool],
        deadline: Deadline,
    ) -> None:
        """`name` is that of the communicator, so each epoch has one roll call."""
        self._prefix, self._members, self._rank = f"recovery/{name}", members, rank
        self._check_in, self._is_broken, self._deadline = check_in, is_broken, deadline
        self._present: dict[int, CheckIn] = {}
        self.gone: frozenset[int] = frozenset()  # the caller keeps this up to date
        self.absent: Sequence[int] = ()  # neither present nor gone
        self.is_abandoned = False  # a request that the store has held up must not decide after this rank has given up
        self.decision: Decision | None = None

    def advance(self, store: Store) -> bool:
        """Do whatever is possible without blocking. Returns whether there is a decision."""
        key, is_overdue, gone = f"{self._prefix}/decision", self._deadline.expired, self.gone
        if (text := peek(store, key)) is None:
            self._take_attendance(store)
            self.absent = [rank for rank in self._members if rank not in self._present and rank not in gone]
            if self.absent and not is_overdue:
                return False
            proposal = self._propose(store, tuple(sorted(self._present.keys() - gone)))
            if self.is_abandoned:
                return False
            text = store.compare_set(key, "", msgspec.json.encode(proposal).decode()).decode()
        self.decision = msgspec.json.decode(text, type=Decision)
        return True

    def is_open(self, store: Store) -> bool:
        return not store.check([f"{self._prefix}/decision"])

    def _take_attendance(self, store: Store) -> None:
        if self._rank not in self._present:
            store.set(f"{self._prefix}/present/{self._rank}", msgspec.json.encode(self._check_in).decode())
        for rank in self._members:
            if rank not in self._present and (text := peek(store, f"{self._prefix}/present/{rank}")):
                self._present[rank] = msgspec.json.decode(text, type=CheckIn)

    def _propose(self, store: Store, survivors: Members) -> Decision:
        check_ins = [self._present[rank] for rank in survivors]
        pairs = {pair for each in check_ins for pair in each.broken_pairs if {*pair[0]} <= {*survivors}}
        is_busy = any(survivors in each.busy_groups for each in check_ins)
        replaces_group = survivors == self._members or is_busy or self._is_broken(store, survivors)
        return Decision(survivors, self.absent, secrets.token_hex(4), replaces_group, sorted(pairs))
