"""Connecting a communicator at its first call, with only its members taking part, and releasing it again."""

from __future__ import annotations

import json
import secrets
from contextlib import closing
from typing import Any, ClassVar, NamedTuple

from .. import _process, _thread_pool
from .._errors import NotInitializedError, log, show_group
from .._membership.agreement import Rendezvous
from .._membership.control_plane import ControlPlane
from .._membership.store import Store
from .._transport import shm_negotiation
from .._transport.backend import Connection, GroupSpec
from .._transport.interface import DeviceTransport, PointToPointTransport
from .._transport.link import BackendLink
from .._waiting import FOREVER, Ready, polled
from ..torch import nccl, private
from ..torch.store import under
from .communicator import Communicator
from .matching import Matcher, PeerMatcher, SelfMatcher
from .operation import CallContext, Operation

_SECONDS_BETWEEN_LOOKS = 0.05


class ConnectOperation(Operation):
    """The operation that only connects. With `for_native`, its result is the backend's own group."""

    connects: ClassVar[bool] = False  # it does that itself, even for a group of one rank

    def __init__(self, *, for_native: bool) -> None:
        self._for_native = for_native

    def communicate(self, context: CallContext) -> None:
        self._connection = context.communicator.connection or connect(context)

    def result(self) -> Any:
        return self._connection.native.get() if self._for_native else None


class _Introduction(NamedTuple):
    """What a member brings to the rendezvous."""

    shortage: str  # of file descriptors
    offer: str  # of shared memory


def connect(context: CallContext) -> Connection:
    communicator, shared = context.communicator, context.communicator.shared
    needed = communicator.creator.backend.descriptors_needed(len(communicator.members))
    shortage = _process.reserve_descriptors(needed, "a new group", wanted=shm_negotiation.DESCRIPTORS)
    is_wanted = shared.wants_shared_memory and len(communicator.members) > 1
    sharing = shm_negotiation.Negotiation(shared.control.rank, is_wanted=is_wanted)
    with closing(sharing), context.watchdog.translating_errors():
        connection, offers = _create_on_backend(context, _Introduction(shortage, sharing.offer))
        sharing.conclude(connection, offers, context.watchdog.wait, is_pair=communicator.is_pair)
    communicator.retain()
    communicator.connection = connection
    if connection.obstacle_to_sharing == shm_negotiation.NOT_COMPILED:
        _warn_once_in_the_job(shared.control, connection.obstacle_to_sharing)
    route = "shared memory" if connection.shared_memory or connection.link else communicator.creator.backend.name
    reason = f" (no shared memory, since {connection.obstacle_to_sharing})" if connection.obstacle_to_sharing else ""
    log.debug(
        "rank %d has connected to %s by %s%s", shared.control.rank, show_group(communicator.members), route, reason
    )
    return connection


def _warn_once_in_the_job(control: ControlPlane, obstacle: str) -> None:
    own = secrets.token_hex(8)
    if control.client.attempt(lambda store: store.compare_set("has-warned", "", own)) == own.encode():
        log.warning("rankgroup: ranks on one host talk through the backend, which is slower, because %s.", obstacle)


def connect_pair(context: CallContext) -> Matcher:
    """A send and a recv may both get here, on different threads. The first one connects."""
    communicator = context.communicator
    context.watchdog.wait(lambda seconds: communicator.connecting.acquire(timeout=seconds))
    try:
        if communicator.failure:
            raise context.watchdog.error_for(communicator.failure)
        matcher = communicator.matcher = communicator.matcher or _new_matcher(context)
    finally:
        communicator.connecting.release()
    context.call.generation = communicator.generation
    return matcher


def connect_nccl(context: CallContext) -> DeviceTransport | None:
    """The transport for the members' GPUs, if there can be one. The first call for a connection is a collective."""
    communicator, control = context.communicator, context.communicator.shared.control
    connection, members, wait = communicator.connection, communicator.members, context.watchdog.wait
    assert connection is not None
    if not connection.has_tried_nccl:
        connection.has_tried_nccl = True
        gpu = context.own_accelerator()
        if nccl.can_serve(gpu, connection.transport, members.index(control.rank), len(members), wait):
            prefix = f"{connection.spec.generation}/nccl"
            communicator.rendezvous_keys.append(f"{prefix}/0")  # where NCCL's first rank writes the communicator's id
            own_store = under(prefix, control.client.connect())  # NCCL blocks on it
            engine = private.nccl(own_store, members, control.rank, connection.spec.name, FOREVER)
            connection.nccl = transport = nccl.NcclTransport(engine, gpu)
            transport.connect(wait)
    return connection.nccl


def release(context: CallContext) -> None:
    """Close the connection. All members must be known to be freeing the group."""
    communicator, control = context.communicator, context.communicator.shared.control
    assert communicator.connection is not None
    creator, spec = communicator.creator, communicator.connection.spec
    own_keys = [*communicator.rendezvous_keys, *communicator.connection.store_keys]

    def queue_closing(store: Store) -> bool:
        creator.add_to_queues(store, "close", spec)
        return True

    context.watchdog.wait(polled(lambda: communicator.shared.launch_monitor.is_idle(communicator)))
    if communicator.failure:  # a launch has been aborted
        raise context.watchdog.error_for(communicator.failure)
    context.watchdog.peers_may_leave = True
    with context.watchdog.translating_errors():
        # Wait for all members first, so that none closes a connection from which a peer is still reading.
        control.status.leave_group(spec.generation, len(spec.members), own_keys, context.watchdog.wait)
        if creator.backend.creates_in_order and control.rank == spec.members[0]:
            context.watchdog.wait(control.client.until(queue_closing))
        closed = creator.close(spec)
        _wait_for_backend(context, closed.wait)
        closed.result()
    communicator.connection = communicator.generation = None
    log.debug("rank %d has freed %s", control.rank, show_group(spec.members))


def discard_later(communicator: Communicator) -> None:
    """Release a pair's connection, or a broken one, once its calls have ended. The caller waits for nothing."""
    shared = communicator.shared

    def wait(ready: Ready) -> None:
        while not ready(_SECONDS_BETWEEN_LOOKS):
            if shared.is_closed:
                raise NotInitializedError("rankgroup is shutting down.")  # which closes every connection

    def discard() -> None:
        wait(polled(lambda: communicator.is_idle, longest_sleep=_SECONDS_BETWEEN_LOOKS))
        if (connection := communicator.connection) and not communicator.failure:
            # Closing a socket drops what is still to be sent, so the peer has to be done too.
            own_keys = [*communicator.rendezvous_keys, *connection.store_keys]
            shared.control.status.leave_group(connection.spec.generation, len(communicator.members), own_keys, wait)
        communicator.disconnect()
        communicator.stop_retaining()

    for call in communicator.calls():
        call.start_clock()
    _thread_pool.submit(discard)


def _create_on_backend(context: CallContext, introduction: _Introduction) -> tuple[Connection, dict[int, str]]:
    """This cannot be cancelled, so the members first make sure that all are present. Also returns their offers."""
    communicator, control = context.communicator, context.communicator.shared.control
    creator, members = communicator.creator, communicator.members
    metadata = json.dumps(introduction) if any(introduction) else ""
    rendezvous = Rendezvous(communicator.name, members, control.rank, metadata)

    def introductions() -> dict[int, _Introduction]:
        return {rank: _Introduction(*json.loads(text)) for rank, text in rendezvous.metadata.items()}

    def shortages() -> dict[int, str]:
        return {rank: each.shortage for rank, each in introductions().items() if each.shortage}

    def spec() -> GroupSpec:
        has_native = not (communicator.id.context or creator.backend is not control.backend)
        return GroupSpec(members, communicator.name, rendezvous.key, has_native, communicator.epoch is not None)

    def advance(store: Store) -> bool:
        is_complete = rendezvous.advance(store)
        if is_complete and rendezvous.is_leader and not shortages():
            creator.add_to_queues(store, "create", spec())
        return is_complete

    try:
        context.watchdog.wait(control.client.until(advance))
    except BaseException:
        if control.client.attempt(rendezvous.cancel) is False and not shortages():
            communicator.generation = rendezvous.key
            creator.create(spec(), 0)  # too late to cancel: the peers would wait for this rank in the backend
        raise
    communicator.generation = context.call.generation = rendezvous.key
    if short := shortages():
        raise context.watchdog.fail_because([*short], "; ".join(f"rank {rank} {text}" for rank, text in short.items()))
    # On MPI and Horovod this only fetches the outcome: `add_to_queues` has set off the creation on each rank.
    created = creator.create(spec(), context.call.timeout)
    _wait_for_backend(context, created.wait)
    communicator.rendezvous_keys = rendezvous.own_keys()
    return created.result(), {rank: each.offer for rank, each in introductions().items()}


def _new_matcher(context: CallContext) -> Matcher:
    communicator = context.communicator
    if len(communicator.members) == 1:
        communicator.retain()
        return SelfMatcher()
    connection, peer = connect(context), 1 - communicator.members.index(communicator.shared.control.rank)
    assert isinstance(connection.transport, PointToPointTransport)
    return PeerMatcher(connection.link or BackendLink(connection.transport, peer))


def _wait_for_backend(context: CallContext, ready: Ready) -> None:
    backend = context.communicator.creator.backend
    if backend.creates_on_all_ranks:
        context.watchdog.non_members = sorted(set(range(backend.size)) - set(context.communicator.members))
    context.watchdog.wait(ready)
    context.watchdog.non_members = ()
