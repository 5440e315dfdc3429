"""Which communicators are broken, which ranks have left, and waiting for the others at shutdown."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from .. import _process
from .._waiting import Deadline, Ready, Wait
from . import records
from .agent import Agent
from .records import Departure, Failure
from .store import Store, StoreClient, StoreLostError, peek

_SECONDS_BETWEEN_QUESTIONS = 5.0
_LEAST_PATIENCE = 60.0


_LOST_MESSAGES = {
    "rank 0": "rank 0, which holds the job's store, has failed or been killed",
    "outside": "the process that holds the job's store has gone",
    "program": "the process that holds torch.distributed's store has gone",
}
# What it means when a rank does not report, as a verb and the rest of the sentence.
_NO_ANSWER = ("does", "not answer (stopped, cut off, or in code that holds the GIL)")
_NOT_IN_A_CALL = ("is", "not in any rankgroup call (after rankgroup.init() a rank can also say where it is)")


class StatusStore:
    """The methods that calls use never block for long. If the store is slow or lost, they report nothing new.

    In a store that is borrowed from the program, ranks do not announce that they leave, and answer questions only
    while they wait.
    """

    def __init__(self, client: StoreClient, agent: Agent, rank: int, size: int) -> None:
        self._client = client
        self._agent = agent
        self._rank = rank
        self._size = size
        self._is_borrowed = client.holder == "program"
        self._has_posted_failure = False
        self._departures: dict[int, Departure] = {}
        self._posts_seen: dict[int, int] = {}
        self._stages: set[str] = set()  # of shutdown, that this rank has reached
        self.host = 0 if client.holder == "rank 0" else None  # the rank whose process holds the store
        self.lost_message = _LOST_MESSAGES[client.holder]
        self.silence_message = _NOT_IN_A_CALL if self._is_borrowed else _NO_ANSWER
        self.visible_pids: Mapping[int, int] = {}  # by rank, of the peers whose processes this one can see
        if not self._is_borrowed:
            client.start()  # now, since Python 3.12 starts no thread during exit
            agent.listen()

    def failure(self, name: str, generation: str | None) -> Failure | None:
        """Why the communicator with this name is broken, if a member has posted that."""
        key = self._failure_key(name, generation)
        text = key and self._client.attempt(lambda store: peek(store, f"{key}/failure"))
        return json.loads(text) if text else None

    def post_failure(self, name: str, generation: str | None, failure: Failure) -> Failure:
        """Post a failure. Returns the first one that any member posted, which all members then report."""

        def post(store: Store) -> bytes:
            store.set("broken", "1")
            return store.compare_set(f"{key}/failure", "", json.dumps(failure))

        self._has_posted_failure = True
        key = self._failure_key(name, generation)
        text = key and self._client.attempt(post)
        return json.loads(text) if text else failure

    def ended(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` whose process has ended, as far as this rank can see. It does not need the store."""
        return [rank for rank in ranks if rank in self.visible_pids and _process.has_ended(self.visible_pids[rank])]

    def notice_exits(self, ranks: Iterable[int]) -> None:
        """Post a departure for those that have ended without one."""
        for rank in self.ended(ranks):
            self._client.attempt(partial(records.post_exit, rank=rank, cause="is lost: its process has ended"))

    def take_number(self, name: str) -> int:
        """A number that is larger than any that a rank has taken before, or 0 if the store is lost."""
        return self._client.attempt(lambda store: store.add(f"number/{name}", 1), _LEAST_PATIENCE) or 0

    def leave_group(self, generation: str, size: int, own_keys: Iterable[str], wait: Wait) -> None:
        """Delete the keys that this rank wrote to create a group, and wait until all members are done with it."""
        counter = f"{generation}/left"
        has_counted = False

        def step(store: Store) -> bool:
            nonlocal has_counted
            for key in () if has_counted else own_keys:
                store.delete_key(key)
            count = store.add(counter, 0 if has_counted else 1)
            has_counted = True
            if count >= size and store.add(counter, 1) == 2 * size:  # the last member to see it
                store.delete_key(counter)
            return count >= size

        try:
            wait(self._client.until(step))
        except StoreLostError:
            # The program may destroy its world, and the store with it, as soon as one rank has seen that all are done.
            if not self._is_borrowed:
                raise

    def departures(self, ranks: Iterable[int]) -> dict[int, Departure]:
        """Those of `ranks` that will make no more calls."""
        if self._is_borrowed:
            return {}
        asked = list(ranks)

        def refresh(store: Store) -> None:
            posts = int(peek(store, "left") or 0)
            for rank in asked:
                if self._posts_seen.get(rank, 0) < posts and (text := peek(store, f"left/{rank}")):
                    self._departures[rank] = json.loads(text)
                self._posts_seen[rank] = posts

        self._client.attempt(refresh)
        return {rank: self._departures[rank] for rank in asked if rank in self._departures}

    def first_to_fail(self) -> int | None:
        return None if self._is_borrowed else self._client.attempt(records.first_to_fail)

    def post_departure(self, departure: Departure) -> None:
        """A rank that has left may post again, to say that it has failed since."""

        def post(store: Store) -> None:
            store.set(f"left/{self._rank}", json.dumps(departure))
            if departure["failure"]:
                store.compare_set("failed", "", str(self._rank))
            store.add("left", 1)

        if not self._is_borrowed:
            self._client.attempt(post, 2.0)

    def post_finished(self) -> None:
        """Say that this rank's last call has ended, without waiting for the others'."""
        self._reach("finished")

    def hosts_store_in_use(self) -> bool:
        """Whether this rank holds the store, and a peer may still use it."""

        def is_any_connected(store: Store) -> bool:
            return any(rank != self._rank for rank in self._awaited("disconnected", store))

        return self.host == self._rank and not self._client.lost and self._client.attempt(is_any_connected) is not False

    def await_peers(self, timeout: float, linger: float | None) -> bool:
        """After this rank's last call, wait for everyone else's. Returns whether all ranks have left without failing.

        A rank that is failing waits only for `linger` seconds.
        """
        if self._is_borrowed:
            return False
        all_finished = self._reach("finished")
        with contextlib.suppress(StoreLostError):
            if linger is not None:
                all_finished(linger)
                return False
            # Peers may go on working for days, so the deadline runs only while the one that we ask does not answer.
            deadline = Deadline(max(timeout, _LEAST_PATIENCE))
            self.notice_exits(self.visible_pids)
            while not all_finished(_SECONDS_BETWEEN_QUESTIONS):
                self.notice_exits(self.visible_pids)
                working = self._client.attempt(self._first_still_working)
                if working is not None and self._agent.collect_reports([working])[working]:
                    deadline = Deadline(deadline.seconds)
                elif deadline.expired:
                    self._client.attempt(self._give_up_on_the_unfinished)
                    return False
            return self._is_unset("failed") and self._is_unset(records.ANY_LOST)
        return False

    def may_have_abandoned_calls(self, left_together: bool) -> bool:
        if self._is_borrowed or self._has_posted_failure:
            return self._has_posted_failure
        return not (left_together and self._is_unset("broken"))

    def disconnect(self, seconds: float) -> None:
        """Tell the store's holder that this rank no longer needs the store. Rank 0 waits `seconds` for the rest."""
        all_disconnected = self._reach("disconnected")
        if self._rank == 0 and seconds and not self._is_borrowed:  # it may hold even an outside store
            with contextlib.suppress(StoreLostError):
                all_disconnected(seconds)

    def _failure_key(self, name: str, generation: str | None) -> str | None:
        """In a borrowed store, a key made from the name could be from an earlier run. A generation is random."""
        return generation if self._is_borrowed else name

    def _reach(self, stage: str) -> Ready:
        """Post that this rank has reached a stage of shutdown. The result is ready once all have that are not lost."""

        def post(store: Store) -> None:
            store.set(f"{stage}/{self._rank}", "1")
            store.add(stage, 1)

        def have_all(store: Store) -> bool:
            if store.add(stage, 0) == self._size:
                return True
            return store.check([records.ANY_LOST]) and next(self._awaited(stage, store), None) is None

        if stage not in self._stages and not self._is_borrowed:
            self._stages.add(stage)
            self._client.attempt(post, 2.0)
        return self._client.until(have_all)

    def _awaited(self, stage: str, store: Store) -> Iterator[int]:
        """The ranks that have not reached that stage of shutdown, and have neither ended nor fallen silent."""
        behind = (rank for rank in range(self._size) if not store.check([f"{stage}/{rank}"]))
        return (rank for rank in behind if not store.check([records.lost_key(rank)]))

    def _first_still_working(self, store: Store) -> int | None:
        return next((rank for rank in self._awaited("finished", store) if not records.is_excluded(store, rank)), None)

    def _give_up_on_the_unfinished(self, store: Store) -> None:
        for rank in self._awaited("finished", store):
            records.post_silence(store, rank)

    def _is_unset(self, key: str) -> bool:
        """Every rank must get the same answer, so this waits for a slow store."""
        return bool(self._client.attempt(lambda store: not store.check([key]), 60.0))
