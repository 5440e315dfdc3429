"""One value from one rank to another.

First goes an envelope, which says how long the rest is, and holds the header and the data as far as they fit.
What does not fit follows, cut up in a way that both ends work out from the header.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._base import buffers, devices
from .._base.backend import CPU, DirectChannel
from .._base.buffers import Parts
from .._base.errors import MalformedError
from .._lanes import making
from .._lanes.lane import LEAVES_RECORDED, Stream
from .._lanes.watch import Watch
from .._values.decoding import Arrival
from .._values.encoding import encode
from . import limits
from .operation import Operation

_PREFIX = struct.Struct("<3Q")


class _Lengths(NamedTuple):
    head: int
    host: int
    device: int

    @property
    def head_rides(self) -> bool:
        return self.head <= limits.room(2)

    @property
    def host_rides(self) -> bool:
        return self.head + self.host <= limits.room(2)


class Send(Operation):
    def __init__(self, value: Any, stream: Stream, *, allow_pickle: bool) -> None:
        self._stream = stream
        self._parcel = encode(value, allow_pickle=allow_pickle, track=True)
        self.leaves, self.leaf_count = self._parcel.specs, len(self._parcel.specs)

    def communicate(self, watch: Watch) -> None:
        wire, (head, body, *_) = _Wire(watch, self._stream), self._parcel
        lengths = _Lengths(len(head), buffers.length(body.host), buffers.length(body.device))
        riders = buffers.memories(body.host if lengths.host_rides else ())
        envelope = bytearray().join([_PREFIX.pack(*lengths), head if lengths.head_rides else b"", *riders])
        # Alone, since it is a copy: if this call gives up, a late receiver must not get the program's own memory.
        wire.send([buffers.from_bytes(envelope)], expected=False)
        watch.call.met = time.monotonic()
        if not lengths.head_rides:
            wire.send([buffers.from_bytes(bytearray(head))])
        wire.send(() if lengths.host_rides else body.host)
        wire.send(body.device)


class Receive(Operation):
    def __init__(self, stream: Stream, *, allow_pickle: bool) -> None:
        self._stream = stream
        self._allow_pickle = allow_pickle

    def communicate(self, watch: Watch) -> None:
        wire, call = _Wire(watch, self._stream), watch.call
        envelope = buffers.blank([_PREFIX.size + limits.room(2)], torch.uint8, CPU)
        wire.receive([envelope], expected=False)
        call.met = time.monotonic()
        (content,) = buffers.memories([envelope])
        lengths = _Lengths(*_PREFIX.unpack_from(content))
        end_of_head = _PREFIX.size + lengths.head
        head = content[_PREFIX.size : end_of_head] if lengths.head_rides else memoryview(bytearray(lengths.head))
        if not lengths.head_rides:
            wire.receive([buffers.from_bytes(head)])

        self._arrival = Arrival(bytes(head), lengths.host + lengths.device, lambda: devices.in_use(call.local_rank))
        call.leaves, call.leaf_count = self._arrival.specs[:LEAVES_RECORDED], len(self._arrival.specs)
        body = self._arrival.body
        if (buffers.length(body.host), buffers.length(body.device)) != (lengths.host, lengths.device):
            raise MalformedError("a received header is malformed: it describes other bytes than its sender announced")
        if lengths.host_rides:
            buffers.fill(body.host, content[end_of_head:])
        wire.receive(() if lengths.host_rides else body.host)
        wire.receive(body.device)

    def result(self) -> Any:
        for tensor in self._arrival.tracked:
            tensor.requires_grad_()
        return self._arrival.value(allow_pickle=self._allow_pickle, records={})


class _Wire:
    """A call's view of its stream. Accelerator data is staged through the host, a batch at a time.

    Only an envelope is not `expected`, and it is one message whatever its length.
    """

    def __init__(self, watch: Watch, stream: Stream) -> None:
        channel = making.connect(watch)
        assert isinstance(channel, DirectChannel)
        self._channel = channel
        self._watch = watch
        self._route = (watch.bond.members.index(stream.peer), stream.tag, watch.wait)

    def send(self, parts: Parts, *, expected: bool = True) -> None:
        for batch in _batches(parts) if expected else [[parts]]:
            messages = [buffers.packed(run, CPU) for run in batch]
            with self._watch:
                self._channel.send(messages, *self._route, expected=expected)

    def receive(self, parts: Parts, *, expected: bool = True) -> None:
        for batch in _batches(parts) if expected else [[parts]]:
            windows = [buffers.window(run, CPU) for run in batch]
            with self._watch:
                self._channel.receive(windows, *self._route, expected=expected)
            for window, run in zip(windows, batch, strict=True):
                buffers.unpack(window, run)


def _batches(parts: Parts) -> Iterator[Sequence[Parts]]:
    """Runs of parts, one for each message, in batches that need less than two chunks of scratch memory."""
    runs = list(buffers.cut([part for part in parts if part.nbytes < limits.PACKED], limits.CHUNK))
    for part in parts:
        if part.nbytes >= limits.PACKED:
            runs += buffers.cut([part], limits.CHUNK)
    batch: list[Parts] = []
    scratch = 0
    for run in runs:
        batch.append(run)
        scratch += 0 if len(run) == 1 and run[0].is_cpu else buffers.length(run)
        if scratch >= limits.CHUNK:
            yield batch
            batch, scratch = [], 0
    if batch:
        yield batch
