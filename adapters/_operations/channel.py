"""A call's view of its transport: ranks in the caller's order, data of any length, and a watchdog on every wait."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch

from .._communicator.watchdog import Watchdog
from .._transport import buffers, devices
from .._transport.buffers import Parts
from .._transport.interface import CPU, Transport
from .._transport.single import SingleTransport
from . import limits

T = TypeVar("T")

_NO_PEERS = SingleTransport()


class Channel:
    """Constructing one connects the communicator if needed. Members are given as positions in the caller's order."""

    has_compared_fingerprints = False  # a large group compares them once, before its first handshake

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self.call = watchdog.call
        group = self.call.group
        self.size = size = len(group.ranks)
        self.position: int = group.position  # type: ignore[assignment]
        self.is_large = size > limits.MAX_SMALL_GROUP
        self.eager_bytes = limits.eager_bytes(size)
        # A call with at most this many bytes is one exchange between all members. A large group avoids those.
        self.max_eager_call = -1 if self.is_large else self.eager_bytes
        self.row_buffer = watchdog.communicator.row_buffer
        self._order = group.order
        connection = watchdog.communicator.connection
        self.transport: Transport = connection.transport if connection and size > 1 else _NO_PEERS

    def accelerator(self) -> torch.device:
        return devices.in_use(self._watchdog.communicator.shared.local_rank)

    def staging_device(self, *, on_device: bool) -> torch.device:
        """Where data must be in order to be sent. For accelerator data this is a collective."""
        if not on_device:
            return CPU
        with self._watchdog.translating_errors():
            return self.transport.staging_device(self.accelerator(), self._watchdog.wait)

    def exchange(self, messages: Sequence[bytearray], capacity: int) -> list[memoryview]:
        """See `Transport.exchange`."""
        try:  # not `with`: this is the path of every small call
            if self._order is None:
                return [*self.transport.exchange(messages, capacity, self._watchdog.wait)]
            received = self.transport.exchange(self._sorted(messages), capacity, self._watchdog.wait)
        except Exception as error:
            self._watchdog.translate(error)
            raise
        by_position = dict(zip(self._order, received, strict=True))
        return [by_position[position] for position in range(self.size)]

    def all_reduce(self, buffer: torch.Tensor, op: str) -> None:
        """One chunk, on the staging device."""
        with self._watchdog.translating_errors():
            self.transport.all_reduce(buffer, op, self._watchdog.wait)

    def all_to_all(self, sends: Parts, receives: Parts) -> None:
        """One chunk of bytes, on the staging device. This rank's own entries are ignored."""
        sends, receives = list(sends), list(receives)
        sends[self.position] = receives[self.position] = buffers.buffer_for((), sends[self.position].device)
        with self._watchdog.translating_errors():
            self.transport.all_to_all(self._sorted(sends), self._sorted(receives), self._watchdog.wait)

    def all_gather(self, parts: Parts) -> None:
        """One chunk of bytes, on the staging device. Each member has filled its own part."""
        with self._watchdog.translating_errors():
            self.transport.all_gather(self._sorted(parts), self._index(self.position), self._watchdog.wait)

    def all_to_all_in_chunks(
        self,
        sends: Sequence[Parts],
        receives: Sequence[Parts],
        longest: int,
        *,
        on_device: bool = False,
        is_gather: bool = False,
    ) -> None:
        """An all-to-all of any size. All members pass the same `longest`: the most bytes that one sends to another.

        `is_gather` means that each member sends the same data to all peers.
        """
        if longest == 0:
            return
        staging, me = self.staging_device(on_device=on_device), self.position
        step = max(limits.CHUNK // (self.size - 1), 1)
        peers = [peer for peer in range(self.size) if peer != me]
        # The same list often goes to every peer, and is then packed only once.
        outgoing = {id(sends[peer]): buffers.chunks(sends[peer], step) for peer in peers}
        incoming = [buffers.chunks(() if peer == me else receives[peer], step) for peer in range(self.size)]
        nothing = buffers.buffer_for((), staging)
        for _ in range(0, longest, step):
            packed = {key: buffers.packed(next(chunks, ()), staging) for key, chunks in outgoing.items()}
            targets = [next(chunks, []) for chunks in incoming]
            inboxes = [buffers.buffer_for(target, staging) for target in targets]
            if is_gather:
                self.all_gather([*inboxes[:me], packed[id(sends[peers[0]])], *inboxes[me + 1 :]])
            else:
                self.all_to_all([packed.get(id(parts), nothing) for parts in sends], inboxes)
            for inbox, target in zip(inboxes, targets, strict=True):
                buffers.unpack(inbox, target)

    def broadcast(self, parts: Parts, root: int, *, on_device: bool = False) -> None:
        """A sequence of bytes of any length, which is the same on every member."""
        for chunk in buffers.chunks(parts, limits.CHUNK):
            staging = self.staging_device(on_device=on_device)
            buffer = (buffers.packed if self.position == root else buffers.buffer_for)(chunk, staging)
            with self._watchdog.translating_errors():
                self.transport.broadcast(buffer, self._index(root), self._watchdog.wait)
            if self.position != root:
                buffers.unpack(buffer, chunk)

    def _index(self, position: int) -> int:
        """A member's rank in the transport, which numbers the members in ascending order."""
        return position if self._order is None else self._order.index(position)

    def _sorted(self, items: Sequence[T]) -> Sequence[T]:
        return items if self._order is None else [items[position] for position in self._order]
