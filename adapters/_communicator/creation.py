"""Connecting a communicator at its first call, with only its members taking part, and releasing it again."""

from __future__ import annotations

from typing import Any

from .._concurrency.waiting import Ready
from .._control.rendezvous import Rendezvous
from .._control.store import Store
from .._environment.descriptors import describe_shortage
from .._transport.backend import Connection, GroupSpec
from .._transport.interface import PointToPointTransport
from .matching import Matcher, PeerMatcher, SelfMatcher
from .watchdog import Watchdog


class Connect:
    """The operation that only connects. With `for_native`, its result is the backend's own group."""

    def __init__(self, *, for_native: bool) -> None:
        self._for_native = for_native

    def communicate(self, watchdog: Watchdog) -> None:
        self._connection = watchdog.communicator.connection or connect(watchdog)

    def result(self) -> Any:
        return self._connection.native.get() if self._for_native else None


def connect(watchdog: Watchdog) -> Connection:
    """Creating a backend's group cannot be cancelled, so the members first make sure that all of them are present."""
    communicator, control = watchdog.communicator, watchdog.communicator.rank.control
    creator, members = communicator.creator, communicator.members
    shortage = describe_shortage(creator.backend.descriptors_needed(len(members)))
    rendezvous = Rendezvous(communicator.name, members, control.rank, shortage)

    def spec() -> GroupSpec:
        has_native = not (communicator.id.context or creator.backend is not control.backend)
        return GroupSpec(members, communicator.name, rendezvous.key, has_native)

    def advance(store: Store) -> bool:
        is_complete = rendezvous.advance(store)
        if is_complete and rendezvous.is_leader and not rendezvous.problems:
            creator.announce(store, "create", spec())
        return is_complete

    with watchdog:
        try:
            watchdog.wait(control.client.until(advance))
        except BaseException:
            if control.client.attempt(rendezvous.cancel) is False and not rendezvous.problems:
                communicator.generation = rendezvous.key
                creator.create(spec(), 0)  # too late to cancel: the peers would wait for this rank in the backend
            raise
        communicator.generation = watchdog.call.generation = rendezvous.key
        if problems := rendezvous.problems:
            raise watchdog.fail_because([*problems], "; ".join(f"rank {r} {text}" for r, text in problems.items()))
        created = creator.create(spec(), watchdog.call.timeout)
        _wait_for_backend(watchdog, created.wait)
        connection = created.result()
    communicator.rank.retained[communicator.id] = communicator
    communicator.connection = connection
    return connection


def connect_pair(watchdog: Watchdog) -> Matcher:
    """A send and a recv may both get here, on different threads. The first one connects."""
    communicator = watchdog.communicator
    watchdog.wait(lambda seconds: communicator.connecting.acquire(timeout=seconds))
    try:
        if communicator.failure:
            raise watchdog.error_for(communicator.failure)
        matcher = communicator.matcher = communicator.matcher or _new_matcher(watchdog)
    finally:
        communicator.connecting.release()
    watchdog.call.generation = communicator.generation
    return matcher


def release(watchdog: Watchdog) -> None:
    """Close the connection. All members must be known to be freeing the group."""
    communicator, control = watchdog.communicator, watchdog.communicator.rank.control
    assert communicator.connection is not None
    creator, spec = communicator.creator, communicator.connection.spec

    def announce(store: Store) -> bool:
        creator.announce(store, "close", spec)
        return True

    watchdog.peers_may_leave = True
    with watchdog:
        # Wait for all members first, so that none closes a connection from which a peer is still reading.
        control.status.leave_group(spec.generation, len(spec.members), watchdog.wait)
        if creator.backend.creates_in_order and control.rank == spec.members[0]:
            watchdog.wait(control.client.until(announce))
        closed = creator.close(spec)
        _wait_for_backend(watchdog, closed.wait)
        closed.result()
    communicator.connection = communicator.generation = None


def _new_matcher(watchdog: Watchdog) -> Matcher:
    communicator = watchdog.communicator
    if len(communicator.members) == 1:
        communicator.rank.retained[communicator.id] = communicator
        return SelfMatcher()
    transport = connect(watchdog).transport
    assert isinstance(transport, PointToPointTransport)
    return PeerMatcher(transport, 1 - communicator.members.index(communicator.rank.control.rank))


def _wait_for_backend(watchdog: Watchdog, ready: Ready) -> None:
    backend = watchdog.communicator.creator.backend
    if backend.creates_on_all_ranks:
        watchdog.helpers = sorted(set(range(backend.size)) - set(watchdog.communicator.members))
    watchdog.wait(ready)
    watchdog.helpers = ()
