"""Messages between two ranks on one host. Each direction has three rings, in the receiver's part of the segment."""

import math
import time
from collections.abc import Sequence
from functools import partial
from itertools import cycle

import torch

from .._waiting import Wait
from .buffers import memory_of
from .link import FIRST_CAPACITY, TAGS, Link
from .shm_segment import TAKEN, Progress, Segment, Semaphore, Waiter
from .shm_transport import read, write

_FOR_SEMAPHORES = 4096
_FOR_REQUESTS = 2 * len(TAGS)  # at most one request for each tag is open, so this ring is never full

_FIRST_SLOTS = 2  # the receiver holds one until its next poll, and `buffered_bytes` promises a free one
_DATA_SLOTS, _DATA_SLOT = 4, 512 << 10


class _Ring:
    """Slots that one member fills, and the other empties in the same order. Each has its own object for it."""

    def __init__(self, memory: memoryview, size: int, filled: Semaphore, emptied: Semaphore) -> None:
        self.slots = cycle([memory[start : start + size] for start in range(0, len(memory), size)])
        self.filled, self.emptied = filled, emptied


class _Arrivals:
    """Counts what has arrived. The reader sleeps on a second semaphore, the bell, which it can ring itself."""

    def __init__(self, count: Semaphore, bell: Semaphore) -> None:
        self._count, self._bell = count, bell
        self._is_woken = False

    def post(self) -> None:
        self._count.post()
        self._bell.post()

    def wake(self) -> None:
        self._is_woken = True
        self._bell.post()

    def take(self, waiter: Waiter, seconds: float) -> bool:
        if self._count.try_wait() == TAKEN:
            self._bell.try_wait()  # or the rings would pile up
            return True
        until = time.monotonic() + seconds
        while not self._is_woken and waiter.take([self._bell], until - time.monotonic()):
            if self._count.try_wait() == TAKEN:
                return True
        self._is_woken = False
        return False


class _Direction:
    """What one member receives from the other."""

    def __init__(self, segment: Segment, receiver: int) -> None:
        memory = segment.part_of(receiver)
        semaphores = [Semaphore(memory, index, 1 - segment.own) for index in range(7)]
        if receiver == segment.own:
            for semaphore, posts in zip(semaphores, [0, _FIRST_SLOTS, 0, _DATA_SLOTS, 0, 0, 0], strict=True):
                semaphore.initialize(posts)
        requests = _FOR_SEMAPHORES
        sending = requests + _FOR_REQUESTS
        firsts = sending + len(TAGS)
        data = firsts + _FIRST_SLOTS * FIRST_CAPACITY
        self.requests, self.next_request = memory[requests:sending].cast("H"), 0
        self.sending = memory[sending:firsts]
        self.firsts = _Ring(memory[firsts:data], FIRST_CAPACITY, *semaphores[0:2])
        self.data = _Ring(memory[data : data + _DATA_SLOTS * _DATA_SLOT], _DATA_SLOT, *semaphores[2:4])
        self.new_requests, self.new_firsts = _Arrivals(*semaphores[4:6]), _Arrivals(self.firsts.filled, semaphores[6])


class SharedMemoryLink(Link):
    """Both members must have constructed their own before either uses it."""

    buffered_bytes = _DATA_SLOTS * _DATA_SLOT
    longest_poll = math.inf

    def __init__(self, segment: Segment, make_progress: Progress) -> None:
        self._segment = segment
        self._inbox, self._outbox = _Direction(segment, segment.own), _Direction(segment, 1 - segment.own)
        self._sender, self._receiver = Waiter(segment, make_progress), Waiter(segment, make_progress)
        self.sending_here, self.sending_there = self._outbox.sending, self._inbox.sending
        self._holds_first = False  # the slot of the latest first message, which is read where it lies

    def wake(self, *, sender: bool) -> None:
        (self._inbox.new_requests if sender else self._inbox.new_firsts).wake()

    def send_request(self, tag: int) -> None:
        outbox = self._outbox
        outbox.requests[outbox.next_request] = tag
        outbox.next_request = (outbox.next_request + 1) % len(TAGS)
        outbox.new_requests.post()

    def poll_request(self, seconds: float) -> int | None:
        inbox = self._inbox
        if not inbox.new_requests.take(self._sender, seconds):
            return None
        tag, inbox.next_request = inbox.requests[inbox.next_request], (inbox.next_request + 1) % len(TAGS)
        return tag

    def send_first(self, message: bytearray, wait: Wait) -> None:
        self._fill_slot(self._outbox.firsts, memoryview(message), wait)
        self._outbox.new_firsts.post()

    def poll_first(self, seconds: float) -> memoryview | None:
        ring = self._inbox.firsts
        if self._holds_first:
            self._holds_first = False
            ring.emptied.post()
        if not self._inbox.new_firsts.take(self._receiver, seconds):
            return None
        self._holds_first = True
        return next(ring.slots)

    def send_data(self, messages: Sequence[torch.Tensor], wait: Wait) -> None:
        for source in map(memory_of, messages):
            for start in range(0, len(source), _DATA_SLOT):
                self._fill_slot(self._outbox.data, source[start : start + _DATA_SLOT], wait)
                self._outbox.data.filled.post()

    def receive_data(self, messages: Sequence[torch.Tensor], wait: Wait) -> None:
        ring = self._inbox.data
        for sink in map(memory_of, messages):
            for start in range(0, len(sink), _DATA_SLOT):
                if ring.filled.try_wait() != TAKEN:
                    wait(partial(self._receiver.take, [ring.filled]))
                read(next(ring.slots), sink[start : start + _DATA_SLOT])
                ring.emptied.post()

    def close(self) -> None:
        self.sending_here = self.sending_there = None
        self._segment.close()
        del self._inbox, self._outbox

    def _fill_slot(self, ring: _Ring, source: memoryview, wait: Wait) -> None:
        if ring.emptied.try_wait() != TAKEN:
            wait(partial(self._sender.take, [ring.emptied]))
        write(next(ring.slots), source)
