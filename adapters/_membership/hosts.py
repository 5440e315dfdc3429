"""Finding out which ranks share a host, and opening a port on rank 0 that all of them can reach."""

from __future__ import annotations

import hashlib
import json
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import _network, _process
from .._errors import BackendUnavailableError, NotInitializedError, PeerFailedError, PeerTimeoutError, name_ranks
from .._transport.backend import Bootstrap
from .._waiting import Deadline, Ready
from .launcher import Launch

_SECONDS_UNTIL_LATE = 4.0


@dataclass(frozen=True)
class Topology:
    local_rank: int
    # None where it cannot be known without `init`.
    local_ranks: tuple[int, ...] | None
    cross_ranks: tuple[int, ...] | None
    is_homogeneous: bool = field(default=True, compare=False)  # False if `init` has found hosts of different sizes

    @classmethod
    def gathered(
        cls, rank: int, host_ids: Sequence[str], stated: Sequence[int | None], of_other_job: Sequence[bool]
    ) -> Topology:
        """From each rank's host, the local rank that its launcher gave it, and whether that describes another job."""
        claims = Counter(zip(host_ids, stated, strict=True))
        latest: dict[str, dict[int, int]] = {}
        places = []  # for each rank: its local rank, and its host's ranks by local rank
        for peer, (host_id, local_rank) in enumerate(zip(host_ids, stated, strict=True)):
            if of_other_job[peer] and claims[host_id, local_rank] > 1:  # siblings have inherited their parent's
                local_rank = None
            # Two torchrun agents on one machine both count from 0. They are two hosts, as they are to torch.
            if host_id not in latest or local_rank in latest[host_id]:
                latest[host_id] = {}
            host = latest[host_id]
            if local_rank is None:
                local_rank = max(host) + 1 if len(host) in host else len(host)
            host[local_rank] = peer
            places.append((local_rank, host))
        own, host = places[rank]
        cross = tuple(peer for peer, (local_rank, _) in enumerate(places) if local_rank == own)
        is_homogeneous = all(len(other) == len(host) for _, other in places)
        return cls(own, tuple(host[local_rank] for local_rank in sorted(host)), cross, is_homogeneous)

    @classmethod
    def inferred(cls, launch: Launch, rank: int, size: int) -> Topology:
        """What can be known without communicating, for a world that the program has started."""
        local_rank = launch.local_rank if launch.local_rank is not None and launch.size > 1 else rank
        local_size = launch.local_size if (launch.rank, launch.size) == (rank, size) else None
        if size == 1 or (local_rank == rank and local_size == size):
            return cls(local_rank, tuple(range(size)), (rank,))
        first = rank - local_rank
        if launch.launcher == "torchrun" and local_size and 0 <= first <= rank < first + local_size <= size:
            return cls(local_rank, tuple(range(first, first + local_size)), None)  # it numbers ranks host by host
        return cls(local_rank, None, None)

    def local(self, what: str) -> tuple[int, ...]:
        return _require(self.local_ranks, what)

    def cross(self, what: str) -> tuple[int, ...]:
        return _require(self.cross_ranks, what)


def _require(ranks: tuple[int, ...] | None, what: str) -> tuple[int, ...]:
    if ranks is None:
        raise NotInitializedError(
            f"{what} needs to know which host each rank is on, and here only init can find that out. "
            "Call rankgroup.init() on every rank, after init_process_group."
        )
    return ranks


class TimedBootstrap:
    """Exchanges JSON between the ranks while the job starts. One deadline covers all waits, also to open `rounds`."""

    def __init__(
        self,
        seconds: float,
        on_late: Callable[[Sequence[int]], None] | None = None,
        is_cancelled: Callable[[], bool] | None = None,
    ) -> None:
        """`on_late` gets the ranks that have not come after a few seconds, and later whenever those change."""
        self._deadline = Deadline(seconds)
        self._on_late, self._patience = on_late, Deadline(_SECONDS_UNTIL_LATE)
        self._is_cancelled = is_cancelled
        self._late: Sequence[int] | None = None
        self.rounds: Bootstrap | None = None

    def wait(self, ready: Ready) -> None:
        while not ready(min(self._deadline.remaining, 0.1)):
            if self._is_cancelled and self._is_cancelled():
                raise PeerFailedError("init failed: another rank has been lost.")
            if self._on_late and self._patience.expired:
                self._patience = Deadline(_SECONDS_UNTIL_LATE)
                if (late := self.rounds.absent() if self.rounds else [0]) != self._late:
                    self._late = late
                    self._on_late(late)
            if self._deadline.expired:
                missing = self.rounds.absent() if self.rounds else ()
                raise PeerTimeoutError(
                    f"init timed out after {self._deadline.seconds:g} s, waiting for "
                    f"{name_ranks(missing) if missing else 'the other ranks'}. "
                    "Have every rank call init, or raise the timeout.",
                    missing=missing,
                )

    def all_gather(self, mine: Any) -> list[Any]:
        assert self.rounds is not None
        return [json.loads(text) for text in self.rounds.all_gather(json.dumps(mine).encode(), self.wait)]

    def close(self) -> None:
        assert self.rounds is not None
        self.rounds.close(self.wait)


class StoreAddress(NamedTuple):
    host: str  # for this rank to connect to
    port: int
    listener: socket.socket | None  # on rank 0
    outward: str | None = None  # this host's address on its way to the others; None in a job on one host


class Hosts(NamedTuple):
    topology: Topology
    ids: Sequence[str]  # of each rank's host
    address: StoreAddress
    job_id: str  # random, and the same on all ranks
    visible_pids: dict[int, int]  # by rank, of the peers whose processes this one can see
    extras: Sequence[Any]  # what each rank has passed as `extra`


def discover(
    bootstrap: TimedBootstrap, launch: Launch, given: str | None, shortage: str = "", extra: Any = None
) -> Hosts:
    """Every rank calls it. `given` is the user's or the launcher's name for rank 0's host.

    If one rank has a `shortage` of file descriptors, all raise. `extra` is gathered too, which saves a round.
    """
    assert bootstrap.rounds is not None
    rank, size = bootstrap.rounds.rank, bootstrap.rounds.size
    is_other_job = launch.rank != rank or (launch.tells_size and launch.size != size)
    namespace = _process.namespace()
    on_host = [digest(_network.host_identity()), launch.local_rank, is_other_job]
    process = [namespace and digest(namespace), _process.pid, shortage]
    gathered = bootstrap.all_gather([*on_host, *process, secrets.token_hex(4), extra])
    ids, local_ranks, of_other_job, namespaces, pids, shortages, job_ids, extras = zip(*gathered, strict=True)
    for peer, text in enumerate(shortages):
        if text:
            bootstrap.close()
            raise BackendUnavailableError(f"init: rank {peer} {text}.")
    visible = [peer for peer in range(size) if peer != rank and namespace and namespaces[peer] == namespaces[rank]]
    topology = Topology.gathered(rank, ids, local_ranks, of_other_job)
    address = _open_port(bootstrap, rank, ids, given)
    return Hosts(topology, ids, address, job_ids[0], {peer: pids[peer] for peer in visible}, extras)


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _open_port(bootstrap: TimedBootstrap, rank: int, hosts: Sequence[str], given: str | None) -> StoreAddress:
    """Rank 0 listens only at the one address that the other ranks use, if there is one."""
    all_gather = bootstrap.all_gather
    if len(set(hosts)) == 1:
        listener = _network.listen(_network.LOOPBACK) if rank == 0 else None
        return StoreAddress(_network.LOOPBACK, all_gather(listener and listener.getsockname()[1])[0], listener)

    # Rank 0 first listens on every interface, without reading anything, to learn where the other hosts arrive.
    probe = _network.listen(_network.EVERYWHERE) if rank == 0 else None
    names, port = all_gather(probe and [_network.own_addresses(given), probe.getsockname()[1]])[0]
    # One rank tries for each host, since the connections wait in the probe's backlog.
    firsts = {host: peer for peer, host in reversed([*enumerate(hosts)])}
    found = all_gather(_network.find_route(names, port) if 0 < rank == firsts[hosts[rank]] else None)
    routes = [found[firsts[host]] for host in hosts]
    route = routes[rank]
    listener = bound = None
    if probe:
        with probe:
            used = _network.addresses_reached(probe)
        bound = used.pop() if len(used) == 1 else _network.EVERYWHERE
        listener = _network.listen(bound, port)
    bound = all_gather(bound)[0]

    if cut_off := [peer for peer, host in enumerate(hosts) if host != hosts[0] and routes[peer] is None]:
        bootstrap.close()
        raise PeerFailedError(
            f"init: {name_ranks(cut_off)} cannot reach rank 0 on port {port} at {', '.join(names)}. "
            "Let the job's hosts connect to each other on any port.",
            ranks=cut_off,
        )
    if route:
        return StoreAddress(route[0], port, None, outward=route[1])
    return StoreAddress(bound or _network.LOOPBACK, port, listener, outward=bound or next(filter(None, routes))[0])
