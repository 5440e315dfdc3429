"""Opening a port on rank 0 for the job's store, at the one address that the other ranks use."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _network
from .._errors import PeerFailedError, name_ranks


class StoreAddress(NamedTuple):
    host: str  # for this rank to connect to
    port: int
    listener: socket.socket | None  # on rank 0
    outward: str | None = None  # this host's address on its way to the others; None in a job on one host
    cut_off: Sequence[int] = ()  # the ranks that have reached none of the addresses in `tried`
    tried: Sequence[str] = ()

    def require_reachable(self) -> None:
        if self.cut_off:
            raise PeerFailedError(
                f"init: {name_ranks(self.cut_off)} cannot reach rank 0 on port {self.port} at {', '.join(self.tried)}. "
                "Let the job's hosts connect to each other on any port.",
                ranks=self.cut_off,
            )


def open_port(
    all_gather: Callable[[Any], list[Any]], rank: int, hosts: Sequence[str], given: str | None
) -> StoreAddress:
    """Every rank calls it. `hosts` has each rank's host, and `given` is the user's or launcher's name for rank 0's."""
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
        return StoreAddress("", port, listener, cut_off=cut_off, tried=names)
    if route:
        return StoreAddress(route[0], port, None, outward=route[1])
    return StoreAddress(bound or _network.LOOPBACK, port, listener, outward=bound or next(filter(None, routes))[0])
