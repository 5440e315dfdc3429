"""The job's notice board: which groups are broken, and which ranks have left."""

from __future__ import annotations

import json
from collections.abc import Iterable

from .._base.store import Store, peek
from .._base.waiting import Ready
from .notices import Departure, Verdict
from .threads import Clerk


class Board:
    """Nothing here blocks for long: a store that is slow or lost just has no news."""

    def __init__(self, clerk: Clerk, rank: int, size: int, *, fresh: bool) -> None:
        self._clerk = clerk
        self._rank = rank
        self._size = size
        self.fresh = fresh  # else the store is the program's, and may hold an earlier run's notices
        self._departures: dict[int, Departure] = {}
        self._posts_seen: dict[int, int] = {}
        self._has_declared = False

    def verdict(self, key: str) -> Verdict | None:
        text = self._clerk.attempt(lambda store: peek(store, f"{key}/verdict"))
        return json.loads(text) if text else None

    def declare(self, key: str, verdict: Verdict) -> Verdict:
        """Post a verdict, and return the one that stands."""

        def post(store: Store) -> bytes:
            store.set("broken", "1")
            return store.compare_set(f"{key}/verdict", "", json.dumps(verdict))

        self._has_declared = True
        text = self._clerk.attempt(post)
        return json.loads(text) if text else verdict

    def anything_broken(self) -> bool:
        """Whether any call may have been abandoned: by this rank, or in a fresh store by any."""
        return self._has_declared or (self.fresh and not self._is_unset("broken"))

    def departures(self, ranks: Iterable[int]) -> dict[int, Departure]:
        asked = list(ranks)

        def refresh(store: Store) -> None:
            posts = int(peek(store, "left") or 0)
            for rank in asked:
                if self._posts_seen.get(rank, 0) < posts and (text := peek(store, f"left/{rank}")):
                    self._departures[rank] = json.loads(text)
                self._posts_seen[rank] = posts

        if self.fresh:
            self._clerk.attempt(refresh)
        return {rank: self._departures[rank] for rank in asked if rank in self._departures}

    def first_to_fail(self) -> int | None:
        text = self._clerk.attempt(lambda store: peek(store, "failed")) if self.fresh else None
        return int(text) if text else None

    def depart(self, departure: Departure) -> None:
        """A rank that has left may post again, to say that it has failed since."""

        def post(store: Store) -> None:
            store.set(f"left/{self._rank}", json.dumps(departure))
            if departure["failure"]:
                store.compare_set("failed", "", str(self._rank))
            store.add("left", 1)

        if self.fresh:
            self._clerk.attempt(post, 2.0)

    def retire(self) -> Ready:
        """This rank's last call has ended. Ready when every rank's has."""

        def post(store: Store) -> None:
            store.set(f"retired/{self._rank}", "1")
            store.add("retired", 1)

        self._clerk.attempt(post)
        return self._clerk.until(lambda store: store.add("retired", 0) == self._size)

    def first_at_work(self) -> int | None:
        return self._clerk.attempt(
            lambda store: next((rank for rank in range(self._size) if not store.check([f"retired/{rank}"])), None)
        )

    def all_left_well(self) -> bool:
        return self._is_unset("failed")

    def sign_off(self) -> Ready:
        """This rank is done with the store. Its host is ready when all are."""
        self._clerk.attempt(lambda store: store.add("done", 1), 2.0)
        return self._clerk.until(lambda store: store.add("done", 0) == self._size)

    def part(self, key: str, size: int) -> Ready:
        """Ready once all members are done with a group. The last to see that deletes the group's keys."""
        counter = f"{key}/parted"
        arrived = False

        def step(store: Store) -> bool:
            nonlocal arrived
            count, arrived = store.add(counter, 0 if arrived else 1), True
            if count >= size and store.add(counter, 1) == 2 * size:
                for stale in store.list_keys():
                    if stale.startswith(f"{key}/"):
                        store.delete_key(stale)
            return count >= size

        return self._clerk.until(step)

    def _is_unset(self, key: str) -> bool:
        """For questions to which every rank must get the same answer, so it waits out a slow store."""
        return bool(self._clerk.attempt(lambda store: not store.check([key]), 60.0))
