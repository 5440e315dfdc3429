"""What carries the messages between two ranks."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch

from .._waiting import Wait
from . import buffers
from .interface import CPU, PointToPointTransport, Transfer

TAGS = range(1 << 15)
"""Those that a program can use."""

TAG = struct.Struct("<Q")
"""Starts every first message."""

EAGER_CAPACITY = 256 << 10
"""The most bytes of header and payload in a first message."""

FIRST_CAPACITY = 64 + EAGER_CAPACITY


class Link(ABC):
    """Three streams in each direction, each in order: requests that name a tag, first messages, and further data.

    At most one thread sends (it polls for requests) and one thread receives (it sends them) at any time.
    A poll blocks for that many seconds at most.
    """

    buffered_bytes = -1
    """The longest first message, or single message of data after one, that can be sent before the peer polls."""

    longest_poll: ClassVar[float] = 0.002
    """How long a poll may last, so that a newly queued call begins promptly. A link that can be woken has no limit."""

    has_marks: ClassVar[bool] = False
    """Whether the peer sees what `mark` has set."""

    def mark(self, tag: int, *, is_sending: bool) -> None:  # noqa: B027
        """While a send waits for its recv."""

    def is_marked(self, tag: int) -> bool:
        """By the peer."""
        return False

    def wake(self, *, sender: bool) -> None:  # noqa: B027
        """End the sending or the receiving thread's poll, or else its next one."""

    @abstractmethod
    def send_request(self, tag: int) -> None:
        """It does not block. At most one request for each tag is open."""

    @abstractmethod
    def poll_request(self, seconds: float) -> int | None: ...

    @abstractmethod
    def send_first(self, message: bytearray, wait: Wait) -> None: ...

    @abstractmethod
    def poll_first(self, seconds: float) -> memoryview | None:
        """The message may have garbage after its end, and is valid until the next poll."""

    @abstractmethod
    def send_data(self, messages: Sequence[torch.Tensor], wait: Wait) -> None:
        """What did not fit in the latest first message."""

    @abstractmethod
    def receive_data(self, messages: Sequence[torch.Tensor], wait: Wait) -> None:
        """They have the same lengths as the sender's."""

    @abstractmethod
    def close(self) -> None: ...


_REQUESTS, _FIRST_MESSAGES, _DATA = range(3)


class BackendLink(Link):
    """Each stream is one of the backend's tags."""

    def __init__(self, transport: PointToPointTransport, peer: int) -> None:
        self._transport = transport
        self._peer = peer

        self._request = bytearray(TAG.size)
        self._request_buffer = buffers.from_bytes(self._request)
        self._next_request: Transfer | None = None

        self._open_requests: dict[int, Transfer] = {}
        self._first_buffer = buffers.allocate([FIRST_CAPACITY], torch.uint8, CPU)
        self._first = buffers.memory_of(self._first_buffer)
        self._next_first: Transfer | None = None

    def send_request(self, tag: int) -> None:
        request = buffers.from_bytes(bytearray(TAG.pack(tag)))
        self._open_requests[tag] = self._transport.isend([request], self._peer, _REQUESTS, peer_is_ready=False)

    def poll_request(self, seconds: float) -> int | None:
        if self._next_request is None:
            self._next_request = self._irecv(self._request_buffer, _REQUESTS)
        if not self._next_request.ready(seconds):
            return None
        self._next_request = None
        return int(*TAG.unpack(self._request))

    def send_first(self, message: bytearray, wait: Wait) -> None:
        wait(
            self._transport.isend([buffers.from_bytes(message)], self._peer, _FIRST_MESSAGES, peer_is_ready=True).ready
        )

    def poll_first(self, seconds: float) -> memoryview | None:
        if self._next_first is None:
            self._next_first = self._irecv(self._first_buffer, _FIRST_MESSAGES)
        if not self._next_first.ready(seconds):
            return None
        self._next_first = None
        self._open_requests.pop(*TAG.unpack_from(self._first)).finish()
        return self._first

    def send_data(self, messages: Sequence[torch.Tensor], wait: Wait) -> None:
        wait(self._transport.isend(messages, self._peer, _DATA, peer_is_ready=True).ready)

    def receive_data(self, messages: Sequence[torch.Tensor], wait: Wait) -> None:
        wait(self._transport.irecv(messages, self._peer, _DATA, peer_is_ready=True).ready)

    def close(self) -> None:
        pass  # the transport is closed with its connection

    def _irecv(self, buffer: torch.Tensor, stream: int) -> Transfer:
        return self._transport.irecv([buffer], self._peer, stream, peer_is_ready=False)
