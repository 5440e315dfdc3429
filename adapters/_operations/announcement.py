"""How a broadcast opens in a large group."""

from __future__ import annotations

from collections.abc import Sequence

from .._base import buffers
from .._values.parcel import Body, Parcel
from .link import Link
from .opening import confirm


class Announcement:
    """Stands in for an `Opening` in which only the root has a parcel, the same for all."""

    notes: Sequence[bytes] = ()

    def __init__(self, link: Link, parcel: Parcel, root: int) -> None:
        self._link, self._body = link, parcel.body
        size, self._most = confirm(link, len(parcel.head), buffers.length([*parcel.body.host, *parcel.body.device]))
        head = bytearray(parcel.head or size)
        link.stream_broadcast([buffers.from_bytes(head)], root)
        self.heads = [bytes(head) if member == root else b"" for member in range(link.size)]

    def most_bytes_from(self, member: int) -> float:
        return self._most

    def deliver(self, sinks: Sequence[Body], root: int | None, *, alike: bool) -> None:
        assert root is not None
        body = self._body if self._link.me == root else sinks[root]
        self._link.stream_broadcast(body.host, root)
        self._link.stream_broadcast(body.device, root, on_device=True)
