"""How some ranks agree through the store: that all of them are present, or which of them go on."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence

import msgspec

from .._errors import MismatchError, name_ranks
from .._transport.backend import Members
from .._waiting import Deadline
from .store import Store, peek

_CANCELLED = "cancelled"


class _Agreement:
    """Members check in under a common key. Any of them may then propose a decision, and the first one is final."""

    def __init__(self, key: str, members: Sequence[int], rank: int) -> None:
        self.key = key
        self._members = members
        self._rank = rank

    @property
    def _decision_key(self) -> str:
        return f"{self.key}/decision"

    def _key_of(self, rank: int) -> str:
        return f"{self.key}/present/{rank}"

    def _propose(self, store: Store, proposal: str) -> str:
        """Returns the decision."""
        return store.compare_set(self._decision_key, "", proposal).decode()


class Rendezvous(_Agreement):
    """Decides that all members are present, or that it is cancelled. Once complete, its `key` is unique to it.

    The store may hold keys from an earlier run, as it does after a torchrun restart. So the lowest rank, the leader,
    posts a random key as an invitation, and the others check in under whichever invitation they see. The leader
    deletes the invitation before it completes the rendezvous, so a stale invitation never leads to a completed one.
    """

    def __init__(self, name: str, members: Sequence[int], rank: int, metadata: str = "") -> None:
        """Every member gets this rank's `metadata` with the decision, unless it is empty."""
        super().__init__("", members, rank)
        self._invitation = f"invitation/{name}"
        self._own_metadata = metadata
        self.is_leader = rank == members[0]
        self.metadata: dict[int, str] = {}  # by rank, once complete

    def advance(self, store: Store) -> bool:
        """Do whatever is possible without blocking. Returns whether the rendezvous is complete."""
        if not self.is_leader:
            invitation = peek(store, self._invitation)
            if invitation is not None and invitation != self.key:
                self._check_in(store, invitation)
            return bool(self.key) and self._read(peek(store, self._decision_key))
        if not self.key:
            self._check_in(store, secrets.token_hex(8))
            store.set(self._invitation, self.key)
        keys = [self._key_of(rank) for rank in self._members]
        if not store.check(keys):
            return False
        store.delete_key(self._invitation)
        stated = zip(self._members, map(json.loads, store.multi_get(keys)), strict=True)
        return self._read(self._propose(store, json.dumps([(rank, text) for rank, text in stated if text])))

    def cancel(self, store: Store) -> bool:
        """Returns False if it is too late, because the rendezvous is complete."""
        return not (self.key and self._read(self._propose(store, _CANCELLED)))

    def absent(self, store: Store) -> list[int]:
        """The members that have not checked in. Until the leader has arrived, only it is known to be absent."""
        if not self.key:
            return [self._members[0]]
        return [rank for rank in self._members if not store.check([self._key_of(rank)])]

    def own_keys(self) -> list[str]:
        """What this rank should delete once every member has seen the decision."""
        return [self._key_of(self._rank), self._decision_key]

    def _check_in(self, store: Store, key: str) -> None:
        self.key = key
        store.set(self._key_of(self._rank), json.dumps(self._own_metadata))

    def _read(self, decision: str | None) -> bool:
        if decision is None or decision == _CANCELLED:
            return False
        self.metadata = dict(json.loads(decision))
        return True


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


class RollCall(_Agreement):
    """Decides which members go on, once none is missing or a deadline has passed.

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
        super().__init__(f"recovery/{name}", members, rank)
        self._check_in = check_in
        self._is_broken = is_broken
        self._deadline = deadline
        self._present: dict[int, CheckIn] = {}
        self.gone: frozenset[int] = frozenset()  # the caller keeps this up to date
        self.absent: Sequence[int] = ()  # neither present nor gone
        self.is_abandoned = False  # a request that the store has held up must not decide after this rank has given up
        self.decision: Decision | None = None

    def advance(self, store: Store) -> bool:
        """Do whatever is possible without blocking. Returns whether there is a decision."""
        is_overdue = self._deadline.expired
        gone = self.gone  # read once, since the caller's thread replaces it
        if (text := peek(store, self._decision_key)) is None:
            self._take_attendance(store)
            self.absent = [rank for rank in self._members if rank not in self._present and rank not in gone]
            if self.absent and not is_overdue:
                return False
            proposal = self._decision_for(store, tuple(sorted(self._present.keys() - gone)))
            if self.is_abandoned:
                return False
            text = self._propose(store, msgspec.json.encode(proposal).decode())
        self.decision = msgspec.json.decode(text, type=Decision)
        return True

    def is_open(self, store: Store) -> bool:
        return not store.check([self._decision_key])

    def _take_attendance(self, store: Store) -> None:
        if self._rank not in self._present:
            store.set(self._key_of(self._rank), msgspec.json.encode(self._check_in).decode())
        for rank in self._members:
            if rank not in self._present and (text := peek(store, self._key_of(rank))):
                self._present[rank] = msgspec.json.decode(text, type=CheckIn)

    def _decision_for(self, store: Store, survivors: Members) -> Decision:
        check_ins = [self._present[rank] for rank in survivors]
        pairs = {pair for each in check_ins for pair in each.broken_pairs if {*pair[0]} <= {*survivors}}
        is_busy = any(survivors in each.busy_groups for each in check_ins)
        replaces_group = survivors == self._members or is_busy or self._is_broken(store, survivors)
        return Decision(survivors, self.absent, secrets.token_hex(4), replaces_group, sorted(pairs))


def disagreement(argument: str, by_rank: Mapping[int, str]) -> MismatchError | None:
    """The error to raise if the ranks have passed different values for an argument of `init`."""
    passed: dict[str, list[int]] = {}
    for rank, value in by_rank.items():
        passed.setdefault(value, []).append(rank)
    if len(passed) == 1:
        return None
    listing = "".join(f"\n  {name_ranks(ranks)}: {argument}={value}" for value, ranks in passed.items())
    return MismatchError(f"init: the ranks disagree on {argument}.{listing}\nPass the same on every rank.")
