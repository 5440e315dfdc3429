"""How some ranks find out through a store that all of them are present."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from .store import Store, peek

_GO = "go"
_OFF = "off"


class Meeting:
    """Ends in one decision, the same for everyone: go, with a fresh key, or off.

    The store may hold anything from an earlier run, as it does after a torchrun restart. So the lowest
    rank puts up a random key as an invitation, the others sign under whichever invitation they see, and
    it takes the invitation down before it says go. A stale invitation can thus never lead to go.
    """

    def __init__(self, name: str, members: Sequence[int], rank: int) -> None:
        self._invitation = f"invitation/{name}"
        self._members = members
        self._rank = rank
        self.leads = rank == members[0]
        self.key = ""

    def advance(self, store: Store) -> bool:
        """Do whatever is possible now, without blocking. True once the decision is go."""
        if not self.leads:
            seen = peek(store, self._invitation)
            if seen is not None and seen != self.key:
                self._sign(store, seen)
            return bool(self.key) and peek(store, f"{self.key}/decision") == _GO
        if not self.key:
            self._sign(store, secrets.token_hex(8))
            store.set(self._invitation, self.key)
        if not store.check([self._signature(rank) for rank in self._members]):
            return False
        store.delete_key(self._invitation)
        return self._decide(store, _GO)

    def withdraw(self, store: Store) -> bool:
        """Call the meeting off. False if it is too late: the others are going ahead."""
        return not (self.key and self._decide(store, _OFF))

    def absent(self, store: Store) -> list[int]:
        """Those who have not signed. Nobody can before the lowest rank has come, so then it alone."""
        if not self.key:
            return [self._members[0]]
        return [rank for rank in self._members if not store.check([self._signature(rank)])]

    def _sign(self, store: Store, key: str) -> None:
        self.key = key
        store.set(self._signature(self._rank), "1")

    def _signature(self, rank: int) -> str:
        return f"{self.key}/signed/{rank}"

    def _decide(self, store: Store, proposal: str) -> bool:
        return store.compare_set(f"{self.key}/decision", "", proposal).decode() == _GO
