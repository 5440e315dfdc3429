"""The collectives that a rank has passed on to a stock backend, and comparing them with the other members' afterwards.

The members form a ring. Each posts how many calls it has made and a checksum of them all, and reads its two neighbours'
posts. Of two neighbours, the one that is ahead can compute what the other's checksum should be. So a member's work
does not grow with the group. Only once checksums differ do the members post the calls themselves.
"""

import json
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from .._errors import show_group
from .._membership.store import Store, peek
from . import mismatch
from .call import Call

_CALLS_KEPT = 512  # of those that the neighbours have confirmed, since other members may still disagree on them

Status = Literal["open", "closed", "unreliable"]
"""`unreliable` means that some member has made calls that were not recorded, so histories are no longer compared."""


class Post(NamedTuple):
    calls: int
    checksum: int
    status: Status
    latest: str  # its last call


class History:
    """`add` and `withdraw` are for the calling thread. The other methods run as requests on the store's thread."""

    def __init__(self, name: str, ranks: tuple[int, ...], rank: int, timeout: Callable[[], float]) -> None:
        """`timeout` gives that of the calls that have none. It is slow, so it is asked only now and then."""
        self.name, self.ranks, self._rank, self._timeout = name, ranks, rank, timeout
        self.status: Status = "open"
        self.count = 0
        self.latest: Call | None = None
        self._new: deque[Call] = deque()
        self._calls: list[Call] = []
        self._dropped = 0  # how many calls came before those
        self._checksums = [0]  # before the first of those, and after each
        self._posted = Post(0, 0, "open", "")

        members = sorted(ranks)
        own = members.index(rank)
        neighbours = {members[own - 1], members[(own + 1) % len(members)]} - {rank}
        self.posts = dict.fromkeys(neighbours, self._posted)  # the latest that each has made
        self._confirmed = dict.fromkeys(neighbours, 0)  # how many calls each is known to agree on
        self._ahead: dict[int, Post] = {}  # posts that can be compared only once this rank has come as far

    def add(self, call: Call) -> None:
        self.count = call.number = self.count + 1
        self.latest, call.sequence = call, self.name
        self._new.append(call)

    def withdraw(self, call: Call) -> None:
        """The backend has refused the call, so the peers need not have made it."""
        try:
            self._new.remove(call)
            self.count -= 1
        except ValueError:  # it is in a checksum already
            self.status = "unreliable"

    def unanswered(self) -> Call | None:
        """The first call that a neighbour is not known to have made. Any thread may ask."""
        answered = min((post.calls for post in self.posts.values()), default=self.count)
        calls = self._calls if self.status != "unreliable" else []
        index = answered + 1 - calls[0].number if calls else 0
        return calls[index] if index < len(calls) else None

    def exchange(self, store: Store) -> bool:
        """Post what is new, and read the neighbours' posts. Returns whether they agree."""
        self._take_new_calls()
        made = self._dropped + len(self._calls)
        latest = f"{self._calls[-1].name}, at {self._calls[-1].site}" if self._calls else ""
        if (post := Post(made, self._checksums[-1], self.status, latest)) != self._posted:
            if self.status == "closed" and min(self._confirmed.values(), default=made) < made:
                self.post_calls(store)  # this rank will not be there to do it later
            store.set(f"{self.name}/post/{self._rank}", json.dumps(post))
            self._posted = post
        behind = [peer for peer, count in self._confirmed.items() if count < made and self.status != "unreliable"]
        agrees = all(self._compare(store, peer, made) for peer in behind)
        self._forget_old_calls(made)
        return agrees

    def post_calls(self, store: Store) -> None:
        kinds: dict[tuple[object, ...], int] = {}
        calls = [kinds.setdefault((call.name, call.fields, str(call.site)), len(kinds)) for call in self._calls]
        store.set(f"{self.name}/calls/{self._rank}", json.dumps([self._dropped + 1, [*kinds], calls]))

    def have_all_posted_calls(self, store: Store) -> bool:
        return store.check([f"{self.name}/calls/{rank}" for rank in self.ranks])

    def explain_disagreement(self, store: Store) -> str:
        """Describe the first call on which the members that have posted their calls differ."""
        by_number: dict[int, dict[int, mismatch.CallDescription]] = {}
        for rank in self.ranks:
            first, kinds, calls = json.loads(peek(store, f"{self.name}/calls/{rank}") or "[0, [], []]")
            described = [(name, [*self.ranks], dict(fields), site, dict[str, str]()) for name, fields, site in kinds]
            for number, kind in enumerate(calls, first):
                by_number.setdefault(number, {})[rank] = described[kind]
        for number, made in sorted(by_number.items()):
            if _differ(made):
                explained = mismatch.explain([*made], *mismatch.disagreement([*made], [*made.values()]))
                return f"call #{number} on {show_group(self.ranks)}: {explained}"
        return f"the members of {show_group(self.ranks)} have made different calls, and some have not said which."

    def _take_new_calls(self) -> None:
        timeout = self._timeout()
        while self._new:
            try:
                call = self._new.popleft()
            except IndexError:  # it has just been withdrawn
                return
            call.timeout = call.timeout or timeout
            if self.status != "unreliable":
                self._calls.append(call)
                self._checksums.append(zlib.crc32(call.signature.fingerprint, self._checksums[-1]))

    def _compare(self, store: Store, peer: int, made: int) -> bool:
        if text := peek(store, f"{self.name}/post/{peer}"):
            self.posts[peer] = Post(*json.loads(text))
        newest = self.posts[peer]
        if newest.status == "unreliable":
            self.status = "unreliable"
            return True
        post = newest if newest.calls <= made else self._ahead.setdefault(peer, newest)
        if post.calls <= made:
            self._ahead.pop(peer, None)
            if self._checksums[post.calls - self._dropped] != post.checksum:
                return False
            self._confirmed[peer] = post.calls
        return True

    def _forget_old_calls(self, made: int) -> None:
        surplus = min(self._confirmed.values(), default=made) - self._dropped - _CALLS_KEPT
        if surplus > _CALLS_KEPT:
            self._calls, self._checksums = self._calls[surplus:], self._checksums[surplus:]
            self._dropped += surplus


def _differ(made: Mapping[int, mismatch.CallDescription]) -> bool:
    first, *others = made.values()
    return any((name, fields) != (first[0], first[2]) for name, _, fields, _, _ in others)
