"""A call's view of its group: the primitives in the caller's rank order, on data of any length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch

from .._base import buffers, devices
from .._base.backend import CPU, Channel
from .._base.buffers import Parts
from .._base.single import SoloChannel
from .._lanes import making
from .._lanes.watch import Watch
from . import limits

T = TypeVar("T")

_SOLO = SoloChannel()


class Link:
    is_confirmed = False  # whether a large group has compared its fingerprints

    def __init__(self, watch: Watch) -> None:
        ranks, bond = watch.call.ranks, watch.bond
        self.watch = watch
        self.size = len(ranks)
        self.me = ranks.index(watch.control.backend.rank)
        self.is_large = self.size > limits.MOST_PEERS
        self.channel: Channel = _SOLO if self.size == 1 else bond.channel or making.connect(watch)
        # For each of the channel's positions, the caller's; None if they are the same.
        self._order = None if ranks == bond.members else sorted(range(self.size), key=ranks.__getitem__)

    def accelerator(self) -> torch.device:
        return devices.in_use(self.watch.call.local_rank)

    def carrier(self, *, on_device: bool) -> torch.device:
        """Where data must lie to travel. For accelerator data this is a collective."""
        if not on_device:
            return CPU
        with self.watch:
            return self.channel.carrier(self.accelerator(), self.watch.wait)

    def exchange(self, messages: Sequence[bytearray], capacity: int) -> list[memoryview]:
        with self.watch:
            received = self.channel.exchange(self._for_channel(messages), capacity, self.watch.wait)
        if self._order is None:
            return list(received)
        return [message for _, message in sorted(zip(self._order, received, strict=True), key=lambda pair: pair[0])]

    def all_reduce(self, buffer: torch.Tensor, op: str) -> None:
        with self.watch:
            self.channel.all_reduce(buffer, op, self.watch.wait)

    def all_to_all(self, sends: Parts, receives: Parts) -> None:
        """One chunk of bytes, on the carrier. This rank's own entries are ignored."""
        sends, receives = list(sends), list(receives)
        sends[self.me] = receives[self.me] = buffers.window((), sends[self.me].device)
        with self.watch:
            self.channel.all_to_all(self._for_channel(sends), self._for_channel(receives), self.watch.wait)

    def all_gather(self, places: Parts) -> None:
        """One chunk of bytes, on the carrier. Each member has filled its own place."""
        with self.watch:
            self.channel.all_gather(self._for_channel(places), self._position(self.me), self.watch.wait)

    def stream_all_to_all(
        self,
        sends: Sequence[Parts],
        receives: Sequence[Parts],
        longest: int,
        *,
        on_device: bool = False,
        alike: bool = False,
    ) -> None:
        """The `longest` between any two members is known to all. `alike`: every member sends all peers the same."""
        if longest == 0:
            return
        carrier = self.carrier(on_device=on_device)
        step = max(limits.CHUNK // (self.size - 1), 1)
        peers = [peer for peer in range(self.size) if peer != self.me]
        # The same sequence often goes to every peer, and is then packed once.
        outgoing = {id(sends[peer]): buffers.cut(sends[peer], step) for peer in peers}
        incoming = [buffers.cut(() if peer == self.me else receives[peer], step) for peer in range(self.size)]
        nothing = buffers.window((), carrier)
        for _ in range(0, longest, step):
            packed = {key: buffers.packed(next(chunks, ()), carrier) for key, chunks in outgoing.items()}
            places = [next(chunks, []) for chunks in incoming]
            windows = [buffers.window(place, carrier) for place in places]
            if alike:
                self.all_gather([*windows[: self.me], packed[id(sends[peers[0]])], *windows[self.me + 1 :]])
            else:
                self.all_to_all([packed.get(id(parts), nothing) for parts in sends], windows)
            for window, place in zip(windows, places, strict=True):
                buffers.unpack(window, place)

    def stream_broadcast(self, parts: Parts, root: int, *, on_device: bool = False) -> None:
        """A sequence of bytes, equally long on every member."""
        for chunk in buffers.cut(parts, limits.CHUNK):
            carrier = self.carrier(on_device=on_device)
            window = (buffers.packed if self.me == root else buffers.window)(chunk, carrier)
            with self.watch:
                self.channel.broadcast(window, self._position(root), self.watch.wait)
            if self.me != root:
                buffers.unpack(window, chunk)

    def _position(self, member: int) -> int:
        return member if self._order is None else self._order.index(member)

    def _for_channel(self, items: Sequence[T]) -> Sequence[T]:
        return items if self._order is None else [items[position] for position in self._order]
