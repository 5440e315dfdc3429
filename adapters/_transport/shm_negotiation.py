"""How the members of a new group or pair decide, all alike, whether to use shared memory.

1. Each member that is willing opens a mailbox, and brings an offer to the rendezvous: its host and the mailbox.
2. If all have, the lowest member on each host creates a segment, and delivers it to the others there.
3. The others take it from their mailboxes, and all map it.

After steps 2 and 3 the members all-reduce on the backend whether any has failed, and if so all stay on the backend.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence

import torch

from .. import _network
from .._errors import summarize
from .._signals import reraise_if_from_handler
from .._waiting import Wait
from . import shm_segment
from .backend import Connection, Members
from .interface import CPU
from .shm_hierarchy import HierarchicalTransport
from .shm_link import SharedMemoryLink
from .shm_mailbox import Mailbox, deliver
from .shm_segment import Segment
from .shm_transport import SharedMemoryTransport

DESCRIPTORS = 3
"""The most that a negotiation has open at once. One stays open."""

_TURNED_OFF = "it is turned off, by init(shared_memory=False) or RANKGROUP_SHARED_MEMORY"
NOT_COMPILED = (
    "rankgroup was installed without its C extension; install a C compiler and Python's headers, and reinstall"
)


class Negotiation:
    def __init__(self, rank: int, *, is_wanted: bool) -> None:
        self._rank = rank
        self._mailbox: Mailbox | None = None
        self._segment: Segment | None = None
        self._obstacle = "" if is_wanted else _TURNED_OFF
        self.offer = ""
        self._attempt(self._make_offer)

    def conclude(self, connection: Connection, offers: Mapping[int, str], wait: Wait, *, is_pair: bool) -> None:
        """Give the connection shared memory, or the reason why this rank cannot have it. `offers` are by rank."""
        members = connection.spec.members
        hosts = _hosts(members, offers) if all(map(offers.get, members)) else ()
        if 0 < len(hosts) < len(members):
            here = next([members[member] for member in host] for host in hosts if members.index(self._rank) in host)
            steps: list[Callable[[], None]] = [
                lambda: self._create(here, offers, is_pair=is_pair),
                lambda: self._attach(here, connection, hosts, is_pair=is_pair),
            ]
            if all(self._all_succeed(step, connection, wait) for step in steps):
                self._segment = None  # the connection will close it
            else:
                connection.shared_memory = connection.link = None
        connection.obstacle_to_sharing = self._obstacle

    def close(self) -> None:
        if self._mailbox:
            self._mailbox.close()
        if self._segment:
            self._segment.close()

    def _make_offer(self) -> None:
        self._mailbox = Mailbox()
        host = hashlib.blake2b(_network.host_identity().encode(), digest_size=8).hexdigest()
        self.offer = f"{host} {self._mailbox.address}"

    def _create(self, here: Sequence[int], offers: Mapping[int, str], *, is_pair: bool) -> None:
        if not shm_segment.IS_COMPILED:
            self._obstacle = NOT_COMPILED
        elif self._rank == here[0]:
            native = shm_segment.native
            memory = native.create_memory(native.LINK_BYTES if is_pair else len(here) * native.MEMBER_BYTES)
            self._segment = Segment(memory, here, self._rank)
            for rank in here[1:]:
                deliver(self._segment.descriptor, offers[rank].split()[1])

    def _attach(
        self, here: Sequence[int], connection: Connection, hosts: Sequence[Sequence[int]], *, is_pair: bool
    ) -> None:
        assert self._mailbox is not None
        segment = self._segment = self._segment or Segment(self._mailbox.take(), here, self._rank)
        backend, own = connection.transport, connection.spec.members.index(self._rank)
        segment.join(backend.make_progress)
        if is_pair:
            connection.link = SharedMemoryLink(segment)
        else:
            local = SharedMemoryTransport(segment, backend)
            connection.shared_memory = local if len(hosts) == 1 else HierarchicalTransport(backend, local, hosts, own)

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            if not self._obstacle:
                step()
        except OSError as error:
            reraise_if_from_handler(error)
            self._obstacle = f"it cannot be set up ({summarize(error)})"

    def _all_succeed(self, step: Callable[[], None], connection: Connection, wait: Wait) -> bool:
        self._attempt(step)
        failures = torch.tensor([bool(self._obstacle)], dtype=torch.int32, device=CPU)
        connection.transport.all_reduce(failures, "sum", wait)
        return not failures.item()


def _hosts(members: Members, offers: Mapping[int, str]) -> list[list[int]]:
    """The positions of the members on each host."""
    by_host: dict[str, list[int]] = {}
    for position, rank in enumerate(members):
        by_host.setdefault(offers[rank].split()[0], []).append(position)
    return [*by_host.values()]
