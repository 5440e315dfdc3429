"""Collectives between the members on one host.

They run in rounds. In a round each member writes to its own part of the segment, posts to every peer, waits for every
peer's post, and reads their parts. Successive rounds use two buffers in turn, so a member overwrites a buffer only
after all peers have posted in the next round, when they have finished reading it.

A member posts only once it has written, and one that gives up never writes again. So no peer can read half a value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch

from .._concurrency.waiting import Wait
from .._transport.buffers import from_bytes, memory_of
from .._transport.interface import EMPTY, Transport
from .segment import Segment
from .semaphores import Semaphore, Waiter

# A member's part of the segment holds the semaphores on which it waits, and then two buffers of each kind.
# Messages have their own, because they must stay readable while the call goes on to move bulk data.
_FOR_SEMAPHORES, _FOR_MESSAGES, _FOR_DATA = 1 << 20, 1 << 20, 2 << 20

# A round moves at most this much from one member to another. It is still in the cache when the peer reads it.
_PIECE = 512 << 10

_CACHE_LINE = 64


class _Buffers(NamedTuple):
    """Views of the members' buffers for one round."""

    outgoing: list[memoryview]  # this rank's, cut into a share for each member
    incoming: list[memoryview]  # this rank's share of each member's
    whole: list[memoryview]  # each member's, for data that goes to all peers
    numbers: list[memoryview]  # an integer from each member to all, which lies in its own share

    @classmethod
    def at(cls, segment: Segment, start: int, size: int) -> _Buffers:
        members = range(len(segment.ranks))
        whole = [segment.part_of(member)[start : start + size] for member in members]
        length = size // len(members) // _CACHE_LINE * _CACHE_LINE
        shares = [slice(member * length, (member + 1) * length) for member in members]
        return cls(
            [whole[segment.own][share] for share in shares],
            [buffer[shares[segment.own]] for buffer in whole],
            whole,
            [buffer[share][:8].cast("Q") for buffer, share in zip(whole, shares, strict=True)],
        )


class SharedMemoryTransport(Transport):
    """Every member must have constructed its own before any uses it."""

    def __init__(self, segment: Segment, backend: Transport) -> None:
        self._backend, self._own = backend, segment.own
        self._peers = [member for member in range(len(segment.ranks)) if member != self._own]
        self._posts = [Semaphore(segment.part_of(peer), self._own, peer).post for peer in self._peers]
        self._arrivals = [Semaphore(segment.part_of(self._own), peer, peer) for peer in self._peers]
        for semaphore in self._arrivals:
            semaphore.initialize()
        self._segment, self._waiter = segment, Waiter(segment, backend.make_progress)

        messages = [_Buffers.at(segment, _FOR_SEMAPHORES + turn * _FOR_MESSAGES, _FOR_MESSAGES) for turn in (0, 1)]
        start = _FOR_SEMAPHORES + 2 * _FOR_MESSAGES
        data = [_Buffers.at(segment, start + turn * _FOR_DATA, _FOR_DATA) for turn in (0, 1)]
        self._message_rounds, self._data_rounds = cycle(messages), cycle(data)
        self.max_slice = len(data[0].outgoing[0])

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        outgoing, incoming, _, _ = next(self._message_rounds)
        for peer in self._peers:
            outgoing[peer][: len(messages[peer])] = messages[peer]
        self._barrier(wait)
        return incoming

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        sources, sinks = [*map(memory_of, sends)], [*map(memory_of, receives)]
        step, start, longest = min(self.max_slice, _PIECE), 0, max(map(len, sources))
        while True:
            outgoing, incoming, _, numbers = next(self._data_rounds)
            for peer in self._peers:
                write(outgoing[peer], sources[peer][start : start + step])
            numbers[self._own][0] = longest  # only together do the members know how many rounds there are
            self._barrier(wait)
            for peer in self._peers:
                read(incoming[peer], sinks[peer][start : start + step])
                longest = max(longest, numbers[peer][0])
            if (start := start + step) >= longest:
                return

    def gather_slices(
        self, slices: Sequence[torch.Tensor], own: int, allocate: Callable[[int], torch.Tensor], wait: Wait
    ) -> list[torch.Tensor]:
        """The rows are the peers' buffers themselves, which saves a copy."""
        outgoing, incoming, _, _ = next(self._data_rounds)
        for peer in self._peers:
            write(outgoing[peer], memory_of(slices[peer]))
        self._barrier(wait)
        rows, size = [*slices], slices[own].nbytes
        for peer in self._peers:
            rows[peer] = from_bytes(incoming[peer][:size])
        return rows

    def all_gather(self, parts: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        views = [*map(memory_of, parts)]
        for start in range(0, max(map(len, views)), _PIECE):
            whole = next(self._data_rounds).whole
            write(whole[own], views[own][start : start + _PIECE])
            self._barrier(wait)
            for peer in self._peers:
                read(whole[peer], views[peer][start : start + _PIECE])

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        parts = [EMPTY] * len(self._segment.ranks)
        parts[root] = buffer
        self.all_gather(parts, self._own, wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        self._backend.all_reduce(buffer, op, wait)

    def close(self, *, broken: bool) -> None:
        self._segment.close()
        del self._posts, self._arrivals, self._message_rounds, self._data_rounds

    def _barrier(self, wait: Wait) -> None:
        for post in self._posts:
            post()
        awaited = []
        for semaphore in self._arrivals:
            if semaphore.try_wait():
                awaited.append(semaphore)
        if awaited:
            wait(partial(self._waiter.take, awaited))


def write(buffer: memoryview, source: memoryview) -> None:
    buffer[: len(source)] = source


def read(buffer: memoryview, sink: memoryview) -> None:
    sink[:] = buffer[: len(sink)]
