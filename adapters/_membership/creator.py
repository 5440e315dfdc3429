"""Creating and closing a backend's groups, in the way that the backend requires.

The backend's calls cannot be cancelled. So they run on helper threads, and the caller waits with a deadline.
"""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import Any, Literal, TypeAlias

from .. import _thread_pool
from .._future import Future
from .._transport.backend import Backend, Connection, GroupSpec
from .store import Store, StoreClient, await_all, enqueue

Action: TypeAlias = Literal["create", "close"]

# Every member is present by now, so even a call that is nearly out of time gets this long to connect.
_LEAST_SECONDS_TO_CONNECT = 10.0
_SECONDS_FOR_ABANDONED_TRANSFER = 1.0


class Creator:
    """For a backend on which each member connects independently."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._connections: dict[str, Connection] = {}  # by generation

    def add_to_queues(self, store: Store, action: Action, spec: GroupSpec) -> None:
        """Called on the group's lowest rank only, before `create` or `close`."""

    def create(self, spec: GroupSpec, seconds: float) -> Future[Connection]:
        return _thread_pool.submit(lambda: self._create(spec, seconds))

    def close(self, spec: GroupSpec) -> Future[None]:
        return _thread_pool.submit(lambda: self._close(spec))

    def abandon(self, generation: str) -> None:
        """Release a broken connection without the other members."""
        if connection := self._connections.pop(generation, None):
            connection.native.abort(has_lost_a_member=False)
            connection.close(broken=True)

    def stop(self) -> bool:
        """Stop creating groups. Returns False if it is stuck in one, so that `close_all` is not safe."""
        return True

    def close_all(self, *, broken: bool) -> None:
        while self._connections:
            self._connections.popitem()[1].close(broken=broken)

    def _create(self, spec: GroupSpec, seconds: float = 0.0) -> Connection:
        connection = self.backend.create_group(spec, max(seconds, _LEAST_SECONDS_TO_CONNECT))
        self._connections[spec.generation] = connection
        return connection

    def _close(self, spec: GroupSpec) -> None:
        self._connections.pop(spec.generation).close(broken=False)


class OrderedCreator(Creator):
    """For a backend on which overlapping groups deadlock unless all ranks create them in the same order.

    Each rank has a queue in the store, and a thread that works through it. Entries are added under a job-wide lock, so
    all queues have them in the same order. Non-members can thus take part too, without their programs knowing.
    """

    def __init__(self, backend: Backend, client: StoreClient) -> None:
        super().__init__(backend)
        self._client = client
        self._outcomes: dict[tuple[Action, str], Future[Any]] = {}
        self._listener = client.listen(self._run_entries)

    def add_to_queues(self, store: Store, action: Action, spec: GroupSpec) -> None:
        entry = json.dumps([action, *astuple(spec)])
        ranks: Iterable[int] = range(self.backend.size) if self.backend.creates_on_all_ranks else spec.members
        me = str(self.backend.rank)
        while store.compare_set("creation-lock", "", me).decode() != me:
            time.sleep(0.001)
        for rank in ranks:
            enqueue(store, f"creations/{rank}", entry)
        store.delete_key("creation-lock")

    def create(self, spec: GroupSpec, seconds: float) -> Future[Connection]:
        return self._outcome("create", spec)

    def close(self, spec: GroupSpec) -> Future[None]:
        return self._outcome("close", spec)

    def abandon(self, generation: str) -> None:
        """The backend's group stays until shutdown, since closing it needs the other ranks."""
        if connection := self._connections.get(generation):
            connection.close_additions(broken=True)
            connection.transport.await_abandoned(_SECONDS_FOR_ABANDONED_TRANSFER)

    def stop(self) -> bool:
        self._client.attempt(lambda store: enqueue(store, f"creations/{self.backend.rank}", "null"))
        return self._listener.wait(_thread_pool.JOIN_SECONDS)

    def _outcome(self, action: Action, spec: GroupSpec) -> Future[Any]:
        """The member's call and the listener each ask once, in either order. The second removes the entry."""
        key = (action, spec.generation)
        new = Future[Any]()
        future = self._outcomes.setdefault(key, new)
        if future is not new:
            del self._outcomes[key]
        return future

    def _run_entries(self, store: Store) -> bool:
        return all(self._run_entry(json.loads(line)) for line in await_all(store, f"creations/{self.backend.rank}"))

    def _run_entry(self, entry: Any) -> bool:
        if entry is None:
            return False
        action, members, *rest = entry
        spec = GroupSpec(tuple(members), *rest)
        future = self._outcome(action, spec) if self.backend.rank in members else Future()
        run: Callable[[GroupSpec], Any] = self._create if action == "create" else self._close
        try:
            future.set_result(run(spec))
        except Exception as error:
            future.set_error(error)
        return True
