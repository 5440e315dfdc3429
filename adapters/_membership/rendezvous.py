"""How some ranks find out, through a store, that all of them are present."""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence

from .store import Store, peek

_CANCELLED = "cancelled"


class Rendezvous:
    """Ends in one decision that is the same for all members: complete, or cancelled.

    The store may hold keys from an earlier run, as it does after a torchrun restart. So the lowest rank, the leader,
    posts a random key as an invitation, and the others check in under whichever invitation they see. The leader
    deletes the invitation before it completes the rendezvous, so a stale invitation never leads to a completed one.
    """

    def __init__(self, name: str, members: Sequence[int], rank: int, metadata: str = "") -> None:
        """Every member gets this rank's `metadata` with the decision, unless it is empty."""
        self._invitation = f"invitation/{name}"
        self._members = members
        self._rank = rank
        self._own_metadata = metadata
        self.is_leader = rank == members[0]
        self.key = ""  # once complete, it is unique to this rendezvous
        self.metadata: dict[int, str] = {}  # by rank, once complete

    def advance(self, store: Store) -> bool:
        """Do whatever is possible without blocking. Returns whether the rendezvous is complete."""
        if not self.is_leader:
            invitation = peek(store, self._invitation)
            if invitation is not None and invitation != self.key:
                self._check_in(store, invitation)
            return bool(self.key) and self._read(peek(store, f"{self.key}/decision"))
        if not self.key:
            self._check_in(store, secrets.token_hex(8))
            store.set(self._invitation, self.key)
        keys = [self._key_of(rank) for rank in self._members]
        if not store.check(keys):
            return False
        store.delete_key(self._invitation)
        stated = zip(self._members, map(json.loads, store.multi_get(keys)), strict=True)
        return self._decide(store, json.dumps([(rank, text) for rank, text in stated if text]))

    def cancel(self, store: Store) -> bool:
        """Returns False if it is too late, because the rendezvous is complete."""
        return not (self.key and self._decide(store, _CANCELLED))

    def absent(self, store: Store) -> list[int]:
        """The members that have not checked in. Until the leader has arrived, only it is known to be absent."""
        if not self.key:
            return [self._members[0]]
        return [rank for rank in self._members if not store.check([self._key_of(rank)])]

    def own_keys(self) -> list[str]:
        """What this rank should delete once every member has seen the decision."""
        return [self._key_of(self._rank), f"{self.key}/decision"]

    def _check_in(self, store: Store, key: str) -> None:
        self.key = key
        store.set(self._key_of(self._rank), json.dumps(self._own_metadata))

    def _key_of(self, rank: int) -> str:
        return f"{self.key}/present/{rank}"

    def _decide(self, store: Store, proposal: str) -> bool:
        return self._read(store.compare_set(f"{self.key}/decision", "", proposal).decode())

    def _read(self, decision: str | None) -> bool:
        if decision is None or decision == _CANCELLED:
            return False
        self.metadata = dict(json.loads(decision))
        return True
