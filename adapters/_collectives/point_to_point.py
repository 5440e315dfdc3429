"""send and recv. They run once the peer's call has been matched (see `_communicator/matching.py`).

The first message holds the lengths, and the header and the payload as far as they fit. The rest follows in messages
whose sizes both ends work out from the header.
"""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .._communicator.call import LEAVES_RECORDED
from .._communicator.matching import Matcher, PeerMatcher
from .._communicator.streams import current_device
from .._communicator.watchdog import Watchdog
from .._errors import MalformedError
from .._transport import buffers
from .._transport.buffers import Parts
from .._transport.interface import CPU
from .._values.decoding import Decoder
from .._values.encoding import encode
from . import limits
from .operation import Operation

# The tag, which the matcher reads; and the lengths of the header, the host payload and the device payload.
_PREFIX = struct.Struct("<4Q")


class _PointToPoint(Operation):
    def __init__(self, tag: int, allow_pickle: bool) -> None:
        self._tag, self._allow_pickle = tag, allow_pickle
        self.fields = (("tag", str(tag)),)

    def _start(self, watchdog: Watchdog) -> tuple[Matcher, float]:
        """The matcher, and how many bytes may follow the prefix in the first message."""
        matcher = watchdog.communicator.matcher
        assert matcher is not None
        watchdog.call.met = time.monotonic()
        return matcher, limits.eager_bytes(2) if isinstance(matcher, PeerMatcher) else math.inf


class Send(_PointToPoint):
    def __init__(self, value: Any, tag: int, *, allow_pickle: bool) -> None:
        super().__init__(tag, allow_pickle)
        self._value = encode(value, allow_pickle=allow_pickle, track=True)
        self.leaves, self.leaf_count = self._value.specs[:LEAVES_RECORDED], len(self._value.specs)

    def fits_in(self, buffered_bytes: int) -> bool:
        """See `Link.buffered_bytes`."""
        room, size = limits.eager_bytes(2) - len(self._value.header), buffers.length(self._value.tensors)
        is_one_message = room >= 0 and self.leaf_count == 1 and size <= limits.CHUNK
        return size <= buffered_bytes and (size <= room or is_one_message)

    def communicate(self, watchdog: Watchdog) -> None:
        matcher, limit = self._start(watchdog)
        header, payload = self._value.header, self._value.message().payload
        host, device = buffers.length(payload.host), buffers.length(payload.device)
        is_eager = len(header) + host + device <= limit
        first = bytearray(_PREFIX.pack(self._tag, len(header), host, device))
        if len(header) <= limit:
            first += header
        if is_eager:
            buffers.append(first, [*payload.host, buffers.packed(payload.device, CPU)] if device else payload.host)
        with watchdog.translating_errors():
            matcher.send_first(first, watchdog.wait)
        if len(header) > limit:
            _send(watchdog, matcher, [buffers.from_bytes(bytearray(header))])
        if not is_eager:
            _send(watchdog, matcher, payload.host)
            _send(watchdog, matcher, payload.device)

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._value.tensors


class Receive(_PointToPoint):
    def communicate(self, watchdog: Watchdog) -> None:
        (matcher, limit), call = self._start(watchdog), watchdog.call
        first = matcher.take_first(self._tag)
        _, header_size, host, device = _PREFIX.unpack_from(first)
        header_end = _PREFIX.size + header_size
        header = first[_PREFIX.size : header_end] if header_size <= limit else memoryview(bytearray(header_size))
        if header_size > limit:
            _receive(watchdog, matcher, [buffers.from_bytes(header)])

        self._decoder = decoder = Decoder(header.tobytes())
        decoder.allocate(host + device, lambda: current_device(watchdog.communicator.shared.local_rank))
        call.leaves, call.leaf_count = decoder.specs[:LEAVES_RECORDED], len(decoder.specs)
        payload = decoder.payload
        if (buffers.length(payload.host), buffers.length(payload.device)) != (host, device):
            raise MalformedError("a received header is malformed: it describes other bytes than its sender announced")
        if header_size + host + device <= limit:
            buffers.fill(payload.host, first[header_end:])
            if device:
                staged = buffers.buffer_for(payload.device, CPU)
                buffers.fill([staged], first[header_end + host :])
                buffers.unpack(staged, payload.device)
        else:
            _receive(watchdog, matcher, payload.host)
            _receive(watchdog, matcher, payload.device)

    def result(self) -> Any:
        for tensor in self._decoder.tracked:
            tensor.requires_grad = True  # torch.func refuses `requires_grad_()`
        return self._decoder.value(self._allow_pickle, {})

    def received(self) -> Iterable[torch.Tensor]:
        return self._decoder.payload.device


def _send(watchdog: Watchdog, matcher: Matcher, parts: Parts) -> None:
    assert isinstance(matcher, PeerMatcher)
    for batch in _batches(parts):
        outboxes = [buffers.packed(message, CPU) for message in batch]
        with watchdog.translating_errors():
            matcher.link.send_data(outboxes, watchdog.wait)


def _receive(watchdog: Watchdog, matcher: Matcher, parts: Parts) -> None:
    assert isinstance(matcher, PeerMatcher)
    for batch in _batches(parts):
        inboxes = [buffers.buffer_for(message, CPU) for message in batch]
        with watchdog.translating_errors():
            matcher.link.receive_data(inboxes, watchdog.wait)
        for inbox, message in zip(inboxes, batch, strict=True):
            buffers.unpack(inbox, message)


def _batches(parts: Parts) -> Iterator[Sequence[Parts]]:
    """The parts of each message, in batches that need less than two chunks of scratch memory.

    Scratch memory is needed to pack small tensors together, and to stage accelerator data through the host.
    """
    messages = list(buffers.chunks([part for part in parts if part.nbytes < limits.PACKED], limits.CHUNK))
    for part in parts:
        if part.nbytes >= limits.PACKED:
            messages += buffers.chunks([part], limits.CHUNK)
    batch: list[Parts] = []
    scratch = 0
    for message in messages:
        batch.append(message)
        scratch += 0 if len(message) == 1 and message[0].is_cpu else buffers.length(message)
        if scratch >= limits.CHUNK:
            yield batch
            batch, scratch = [], 0
    if batch:
        yield batch
