"""Matching a pair's sends with its receives by tag.

The backends' own tags would need a blocked thread for each pending call, because Gloo's transfers cannot be polled.
So a pair uses three fixed tags. The receiver sends a request that names the program's tag. The sender answers with a
first message, which names that tag too, and then with whatever data did not fit in it.
"""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Set
from queue import Empty, SimpleQueue

import torch

from .._concurrency.waiting import Wait
from .._transport import buffers
from .._transport.buffers import Parts
from .._transport.interface import CPU, PointToPointTransport, Transfer

_REQUESTS, _FIRST_MESSAGES, _DATA = range(3)

_TAG = struct.Struct("<Q")
"""Starts every request and every first message."""

EAGER_CAPACITY = 256 << 10
"""The most bytes of header and payload in a first message to another rank."""

_PREFIX_CAPACITY = 64


class Matcher(ABC):
    """Matches one pair's sends and receives. At most one thread sends and one thread receives at any time."""

    @abstractmethod
    def poll_sends(self, tags: Set[int], seconds: float) -> int | None:
        """One of `tags` that may be sent now, after blocking for that long at most."""

    @abstractmethod
    def send_first(self, message: bytearray, wait: Wait) -> None: ...

    @abstractmethod
    def post_receive(self, tag: int) -> None:
        """A recv with this tag has begun. It does not block."""

    @abstractmethod
    def poll_receives(self, tags: Set[int], seconds: float) -> int | None:
        """One of `tags` whose first message has arrived, after blocking for that long at most."""

    @abstractmethod
    def take_first(self, tag: int) -> memoryview:
        """The message that `poll_receives` has just reported. It is valid until the next call for receiving."""


class PeerMatcher(Matcher):
    def __init__(self, transport: PointToPointTransport, peer: int) -> None:
        self._transport = transport
        self._peer = peer

        self._requested: set[int] = set()  # at most one request for each tag is open
        self._request = bytearray(_TAG.size)
        self._request_buffer = buffers.from_bytes(self._request)
        self._next_request: Transfer | None = None

        self._open_requests: dict[int, Transfer] = {}
        self._first_buffer = buffers.allocate([_PREFIX_CAPACITY + EAGER_CAPACITY], torch.uint8, CPU)
        self._first = buffers.memory_of(self._first_buffer)
        self._next_first: Transfer | None = None

    def poll_sends(self, tags: Set[int], seconds: float) -> int | None:
        while not (matched := tags & self._requested):
            if self._next_request is None:
                self._next_request = self._irecv(self._request_buffer, _REQUESTS)
            if not self._next_request.ready(seconds):
                return None
            self._next_request, seconds = None, 0
            self._requested.add(*_TAG.unpack(self._request))
        tag = min(matched)
        self._requested.remove(tag)
        return tag

    def send_first(self, message: bytearray, wait: Wait) -> None:
        wait(
            self._transport.isend([buffers.from_bytes(message)], self._peer, _FIRST_MESSAGES, peer_is_ready=True).ready
        )

    def post_receive(self, tag: int) -> None:
        request = buffers.from_bytes(bytearray(_TAG.pack(tag)))
        self._open_requests[tag] = self._transport.isend([request], self._peer, _REQUESTS, peer_is_ready=False)

    def poll_receives(self, tags: Set[int], seconds: float) -> int | None:
        if self._next_first is None:
            self._next_first = self._irecv(self._first_buffer, _FIRST_MESSAGES)
        if not self._next_first.ready(seconds):
            return None
        self._next_first = None
        (tag,) = _TAG.unpack_from(self._first)
        self._open_requests.pop(tag).finish()
        return tag if tag in tags else None  # None: its recv has given up, because the peer failed

    def take_first(self, tag: int) -> memoryview:
        return self._first

    def send_data(self, messages: Parts, wait: Wait) -> None:
        """Send the data that did not fit in the latest first message."""
        wait(self._transport.isend(messages, self._peer, _DATA, peer_is_ready=True).ready)

    def receive_data(self, messages: Parts, wait: Wait) -> None:
        wait(self._transport.irecv(messages, self._peer, _DATA, peer_is_ready=True).ready)

    def _irecv(self, buffer: torch.Tensor, transport_tag: int) -> Transfer:
        return self._transport.irecv([buffer], self._peer, transport_tag, peer_is_ready=False)


class SelfMatcher(Matcher):
    """For sends to oneself. Waiting for the recv would hang, so the whole value is buffered in the first message."""

    def __init__(self) -> None:
        self._sent: SimpleQueue[bytearray] = SimpleQueue()
        self._arrived: dict[int, deque[bytearray]] = {}

    def poll_sends(self, tags: Set[int], seconds: float) -> int | None:
        return next(iter(tags))

    def send_first(self, message: bytearray, wait: Wait) -> None:
        self._sent.put(message)

    def post_receive(self, tag: int) -> None:
        pass

    def poll_receives(self, tags: Set[int], seconds: float) -> int | None:
        while not (matched := tags & self._arrived.keys()):
            try:
                message = self._sent.get(timeout=seconds)
            except Empty:
                return None
            self._arrived.setdefault(_TAG.unpack_from(message)[0], deque()).append(message)
        return min(matched)

    def take_first(self, tag: int) -> memoryview:
        message = self._arrived[tag].popleft()
        if not self._arrived[tag]:
            del self._arrived[tag]
        return memoryview(message)
