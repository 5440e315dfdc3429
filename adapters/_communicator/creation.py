"""Connecting a communicator at its first call, with only its members taking part, and releasing it again."""

from __future__ import annotations

from typing import Any, ClassVar

from .._concurrency.waiting import Ready, polled
from .._control.rendezvous import Rendezvous
from .._control.store import Store
from .._environment import descriptors
from .._transport.backend import Connection, GroupSpec
from .._transport.interface import PointToPointTransport
from .matching import Matcher, PeerMatcher, SelfMatcher
from .watchdog import Watchdog
from .work import Runnable


class ConnectOperation(Runnable):
    """The operation that only connects. With `for_native`, its result is the backend's own group."""

    connects: ClassVar[bool] = False  # it does that itself, even for a group of one rank

    def __init__(self, *, for_native: bool) -> None:
        self._for_native = for_native

    def communicate(self, watchdog: Watchdog) -> None:
        self._connection = watchdog.communicator.connection or connect(watchdog)

    def result(self) -> Any:
        return self._connection.native.get() if self._for_native else None


def connect(watchdog: Watchdog) -> Connection:
    """Creating a backend's group cannot be cancelled, so the members first make sure that all of them are present."""
    communicator, control = watchdog.communicator, watchdog.communicator.shared.control
    creator, members = communicator.creator, communicator.members
    shortage = descriptors.make_room(creator.backend.descriptors_needed(len(members)), "a new group")
    rendezvous = Rendezvous(communicator.name, members, control.rank, metadata=shortage)

    def spec() -> GroupSpec:
        has_native = not (communicator.id.context or creator.backend is not control.backend)
        return GroupSpec(members, communicator.name, rendezvous.key, has_native)

    def advance(store: Store) -> bool:
        is_complete = rendezvous.advance(store)
        if is_complete and rendezvous.is_leader and not rendezvous.metadata:
            creator.add_to_queues(store, "create", spec())
        return is_complete

    with watchdog.translating_errors():
        try:
            watchdog.wait(control.client.until(advance))
        except BaseException:
            if control.client.attempt(rendezvous.cancel) is False and not rendezvous.metadata:
                communicator.generation = rendezvous.key
                creator.create(spec(), 0)  # too late to cancel: the peers would wait for this rank in the backend
            raise
        communicator.generation = watchdog.call.generation = rendezvous.key
        if shortages := rendezvous.metadata:
            raise watchdog.fail_because([*shortages], "; ".join(f"rank {r} {text}" for r, text in shortages.items()))
        # On MPI and Horovod this only fetches the outcome: `add_to_queues` has set off the creation on each rank.
        created = creator.create(spec(), watchdog.call.timeout)
        _wait_for_backend(watchdog, created.wait)
        connection = created.result()
    communicator.rendezvous_keys = rendezvous.own_keys()
    communicator.shared.retained[communicator.id] = communicator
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
    communicator, control = watchdog.communicator, watchdog.communicator.shared.control
    assert communicator.connection is not None
    creator, spec = communicator.creator, communicator.connection.spec
    own_keys = [*communicator.rendezvous_keys, *communicator.connection.store_keys]

    def queue_closing(store: Store) -> bool:
        creator.add_to_queues(store, "close", spec)
        return True

    watchdog.wait(polled(lambda: communicator.shared.launch_monitor.is_idle(communicator)))
    if communicator.failure:  # a launch has been aborted
        raise watchdog.error_for(communicator.failure)
    communicator.never_blocking.clear()
    watchdog.peers_may_leave = True
    with watchdog.translating_errors():
        # Wait for all members first, so that none closes a connection from which a peer is still reading.
        control.status.leave_group(spec.generation, len(spec.members), own_keys, watchdog.wait)
        if creator.backend.creates_in_order and control.rank == spec.members[0]:
            watchdog.wait(control.client.until(queue_closing))
        closed = creator.close(spec)
        _wait_for_backend(watchdog, closed.wait)
        closed.result()
    communicator.connection = communicator.generation = None


def _new_matcher(watchdog: Watchdog) -> Matcher:
    communicator = watchdog.communicator
    if len(communicator.members) == 1:
        communicator.shared.retained[communicator.id] = communicator
        return SelfMatcher()
    transport = connect(watchdog).transport
    assert isinstance(transport, PointToPointTransport)
    return PeerMatcher(transport, 1 - communicator.members.index(communicator.shared.control.rank))


def _wait_for_backend(watchdog: Watchdog, ready: Ready) -> None:
    backend = watchdog.communicator.creator.backend
    if backend.creates_on_all_ranks:
        watchdog.non_members = sorted(set(range(backend.size)) - set(watchdog.communicator.members))
    watchdog.wait(ready)
    watchdog.non_members = ()
