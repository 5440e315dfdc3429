"""Collectives between the members on one host.

They run in rounds. In a round each member writes to its own part of the segment, posts to every peer, waits for every
peer's post, and reads their parts. Successive rounds use two buffers in turn, so a member overwrites a buffer only
after all peers have posted in the next round, when they have finished reading it.

A member posts only once it has written, and one that gives up never writes again. So no peer can read half a value.
Reading a peer's own memory (`process_vm_readv`) would save a copy, but needs ptrace rights, and could read a tensor
that a peer which has timed out is already changing.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import torch

from .._waiting import Wait
from .buffers import memory_of
from .interface import EMPTY, Reducer, Slicing, Traits, Transport
from .shm_segment import TAKEN, Segment, Semaphore, Waiter

# A member's part of the segment holds the semaphores on which it waits, and then two buffers of each kind.
# Messages have their own, because they must stay readable while the call goes on to move bulk data.
_FOR_SEMAPHORES, _FOR_MESSAGES, _FOR_DATA = 1 << 20, 1 << 20, 2 << 20

# A round moves at most this much from one member to another. It is still in the cache when the peer reads it.
_PIECE = 512 << 10

_CACHE_LINE = 64


class _Buffers:
    """Views of the members' buffers for one round."""

    def __init__(self, segment: Segment, start: int, size: int) -> None:
        members = range(len(segment.ranks))
        length = size // len(members) // _CACHE_LINE * _CACHE_LINE
        shares = [slice(member * length, (member + 1) * length) for member in members]
        self.whole = [segment.part_of(member)[start : start + size] for member in members]  # for data to all peers
        self.outgoing = [
            self.whole[segment.own][share] for share in shares
        ]  # this rank's, with a share for each member
        self.incoming = [buffer[shares[segment.own]] for buffer in self.whole]  # this rank's share of each member's
        # An integer from each member to all peers, which lies in its own share.
        self.numbers = [buffer[share][:8].cast("Q") for buffer, share in zip(self.whole, shares, strict=True)]
        self._rows: tuple[object, list[torch.Tensor]] = (None, [])

    def rows(self, dtype: torch.dtype, nbytes: int) -> list[torch.Tensor]:
        """The start of each incoming share. Successive pieces are alike, so the latest tensors are kept."""
        if self._rows[0] != (dtype, nbytes):
            self._rows = (dtype, nbytes), [torch.frombuffer(share[:nbytes], dtype=dtype) for share in self.incoming]
        return self._rows[1].copy()


class SharedMemoryTransport(Transport):
    """Every member must have constructed its own before any uses it."""

    traits = Traits(shared_memory="all", chunks_per_reduce=16)

    def __init__(self, segment: Segment, backend: Transport) -> None:
        self._backend, self._own = backend, segment.own
        self._peers = [member for member in range(len(segment.ranks)) if member != self._own]
        self._posts = [Semaphore(segment.part_of(peer), self._own, peer).post for peer in self._peers]
        self._arrivals = [Semaphore(segment.part_of(self._own), peer, peer) for peer in self._peers]
        for semaphore in self._arrivals:
            semaphore.initialize()
        self._segment, self._waiter = segment, Waiter(segment, backend.make_progress)

        messages = [_Buffers(segment, _FOR_SEMAPHORES + turn * _FOR_MESSAGES, _FOR_MESSAGES) for turn in (0, 1)]
        start = _FOR_SEMAPHORES + 2 * _FOR_MESSAGES
        data = [_Buffers(segment, start + turn * _FOR_DATA, _FOR_DATA) for turn in (0, 1)]
        self._message_rounds, self._data_rounds = cycle(messages), cycle(data)
        self._share = min(len(data[0].outgoing[0]), _PIECE)

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        buffers = next(self._message_rounds)
        for peer in self._peers:
            buffers.outgoing[peer][: len(messages[peer])] = messages[peer]
        self._barrier(wait)
        return buffers.incoming

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        sources, sinks = [*map(memory_of, sends)], [*map(memory_of, receives)]
        step, start, longest = self._share, 0, max(map(len, sources))
        while True:
            buffers = next(self._data_rounds)
            for peer in self._peers:
                write(buffers.outgoing[peer], sources[peer][start : start + step])
            buffers.numbers[self._own][0] = longest  # only together do the members know how many rounds there are
            self._barrier(wait)
            for peer in self._peers:
                read(buffers.incoming[peer], sinks[peer][start : start + step])
                longest = max(longest, buffers.numbers[peer][0])
            if (start := start + step) >= longest:
                return

    def reduce_slices(self, slicing: Slicing, reducer: Reducer, wait: Wait) -> None:
        self.reduce_in_pieces(slicing, reducer.reduce, wait)

    def reduce_in_pieces(
        self, slicing: Slicing, reduce: Callable[[Sequence[torch.Tensor], torch.Tensor], None], wait: Wait
    ) -> None:
        """Peers' rows are reduced where they lie, and a piece of the result is sent while it is still in the cache."""
        slices, own, out, parts = slicing
        dtype, peers = slices[own].dtype, self._peers
        count = self._share // max(dtype.itemsize, out.itemsize)
        step, result_step = count * dtype.itemsize, count * out.itemsize
        sources = [*map(memory_of, slices)]
        results = sources if parts is slices else [*map(memory_of, parts)]
        own_rows = _pieces(slices[own], count)
        outs = own_rows if out is slices[own] else _pieces(out, count)
        for index in range(math.ceil(max(map(len, sources)) / step)):
            buffers, piece = next(self._data_rounds), slice(index * step, (index + 1) * step)
            for peer in peers:
                write(buffers.outgoing[peer], sources[peer][piece])
            self._barrier(wait)
            if index < len(outs):
                rows = buffers.rows(dtype, len(sources[own][piece]))
                rows[own] = own_rows[index]
                reduce(rows, outs[index])
            if parts:
                self._share_piece(results, slice(index * result_step, (index + 1) * result_step), wait)

    def all_gather(self, parts: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        views = [*map(memory_of, parts)]
        for start in range(0, max(map(len, views)), _PIECE):
            self._share_piece(views, slice(start, start + _PIECE), wait)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        parts = [EMPTY] * len(self._segment.ranks)
        parts[root] = buffer
        self.all_gather(parts, self._own, wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        self._backend.all_reduce(buffer, op, wait)

    def close(self, *, broken: bool) -> None:
        self._segment.close()
        del self._posts, self._arrivals, self._message_rounds, self._data_rounds

    def _share_piece(self, parts: Sequence[memoryview], piece: slice, wait: Wait) -> None:
        whole = next(self._data_rounds).whole
        write(whole[self._own], parts[self._own][piece])
        self._barrier(wait)
        for peer in self._peers:
            read(whole[peer], parts[peer][piece])

    def _barrier(self, wait: Wait) -> None:
        for post in self._posts:
            post()
        awaited = []
        for semaphore in self._arrivals:
            if semaphore.try_wait() != TAKEN:
                awaited.append(semaphore)
        if awaited:
            wait(partial(self._waiter.take, awaited))


def _pieces(tensor: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    length = tensor.numel()
    return tensor.tensor_split([*range(count, length, count)]) if length > count else [tensor] if length else []


def write(buffer: memoryview, source: memoryview) -> None:
    buffer[: len(source)] = source


def read(buffer: memoryview, sink: memoryview) -> None:
    sink[:] = buffer[: len(sink)]
