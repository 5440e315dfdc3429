"""Messages between two ranks on one host. A first message follows its length in the pipe, and its data follows it."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch

from .._errors import MalformedError
from .._locks import Doorbell
from .._waiting import Wait
from . import shm_segment
from .buffers import from_bytes
from .interface import PeerGoneError
from .link import FIRST_CAPACITY, Link

T = TypeVar("T")

LENGTH = struct.Struct("<Q")


class SharedMemoryLink(Link):
    longest_poll = math.inf
    has_marks = True

    def __init__(self, segment: shm_segment.Segment) -> None:
        self._segment, self._peer = segment, 1 - segment.own
        self.pipes = shm_segment.native.Link(segment.descriptor, segment.own)
        self._wakes = Doorbell(), Doorbell()  # the receiver's and the sender's
        self.buffered_bytes = shm_segment.native.DATA_BYTES - LENGTH.size - FIRST_CAPACITY

    def wake(self, *, sender: bool) -> None:
        self._wakes[sender].ring()
        self.pipes.wake(sender)

    def mark(self, tag: int, *, is_sending: bool) -> None:
        self.pipes.mark(tag, is_sending)

    def is_marked(self, tag: int) -> bool:
        return self.pipes.is_marked(tag)

    def send_request(self, tag: int) -> None:
        self.pipes.request(tag)

    def poll_request(self, seconds: float) -> int | None:
        return self._poll(self.pipes.poll_request, seconds, sender=True)

    def send_first(self, message: bytearray, wait: Wait) -> None:
        self._transfer(from_bytes(bytearray(LENGTH.pack(len(message))) + message), wait, writes=True)

    def poll_first(self, seconds: float) -> memoryview | None:
        if (start := self._poll(partial(self.pipes.peek, LENGTH.size), seconds)) is None:
            return None
        if (length := LENGTH.unpack(start)[0]) > FIRST_CAPACITY:
            raise MalformedError("a message's length is malformed")
        if (whole := self._poll(partial(self.pipes.peek, LENGTH.size + length), seconds)) is None:
            return None
        self.pipes.skip(len(whole))
        return memoryview(whole)[LENGTH.size :]

    def send_data(self, messages: Sequence[torch.Tensor], wait: Wait) -> None:
        for message in messages:
            self._transfer(message, wait, writes=True)

    def receive_data(self, messages: Sequence[torch.Tensor], wait: Wait) -> None:
        for message in messages:
            self._transfer(message, wait, writes=False)

    def close(self) -> None:
        self.pipes.close()
        self._segment.close()

    def _transfer(self, message: torch.Tensor, wait: Wait, *, writes: bool) -> None:
        done, length = 0, message.nbytes

        def go_on(seconds: float) -> bool | None:
            nonlocal done
            done += self.pipes.transfer(writes, message.data_ptr() + done, length - done, seconds)
            return done == length or None

        if not go_on(0):
            wait(lambda seconds: bool(self._poll(go_on, seconds, sender=writes)))

    def _poll(self, poll: Callable[[float], T | None], seconds: float, *, sender: bool = False) -> T | None:
        result = self._segment.poll(poll, seconds, partial(self._wakes[sender].wait, 0))
        if result is None and self._segment.has_left(self._peer) and (result := poll(0)) is None:
            raise PeerGoneError(self._segment.ranks[self._peer])
        return result
