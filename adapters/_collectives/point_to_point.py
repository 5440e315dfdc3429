"""send and recv. They run once the peer's call has been matched (see `_communicator/matching.py`).

The first message holds the lengths, and the header and the payload as far as they fit. The rest follows in messages
whose sizes both ends work out from the header.
"""

import math
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .._communicator.call import LeafSpec, Leaves
from .._communicator.communicator import Communicator
from .._communicator.matching import Matcher, PeerMatcher
from .._communicator.operation import CallContext, Operation
from .._errors import MalformedError
from .._transport import buffers
from .._transport.buffers import Parts
from .._transport.interface import CPU
from .._transport.limits import Limits
from .._transport.link import BackendLink
from ..torch.lending import lent
from . import tensors
from .message import Inbox, Message, Payload, message_of
from .outputs import Outputs

# The tag, which the matcher reads; and the lengths of the header, the host payload and the device payload.
_PREFIX = struct.Struct("<4Q")

_WHY_STAGED = "messages do not use NCCL. For large ones, use broadcast on the two ranks, or dist.send on NCCL."


class Send(Operation):
    """Send `inputs` to the peer. `specs` describes them to the flight recorder, if their own do not."""

    def __init__(self, inputs: Parts, tag: int, specs: Sequence[LeafSpec] | None = None) -> None:
        specs = [*map(tensors.spec, inputs)] if specs is None else specs
        self.fields = (("tag", str(tag)),)
        self.leaves = Leaves.of(specs)
        self._sources = inputs
        self._tag = tag

    def communicate(self, context: CallContext) -> None:
        matcher, limit = _start(context)
        message = self._message()
        header, payload = message.header, message.payload
        host, device = buffers.length(payload.host), buffers.length(payload.device)
        if device:
            context.warn_of_staging(device, _WHY_STAGED)
        is_eager = len(header) + host + device <= limit
        first = bytearray(_PREFIX.pack(self._tag, len(header), host, device))
        if len(header) <= limit:
            first += header
        if is_eager:
            buffers.append(first, [*payload.host, buffers.packed(payload.device, CPU)] if device else payload.host)
        with context.watchdog.translating_errors():
            matcher.send_first(first, context.watchdog.wait)
        if len(header) > limit:
            _send(context, matcher, [buffers.from_bytes(bytearray(header))])
        if not is_eager:
            _send(context, matcher, payload.host)
            _send(context, matcher, payload.device)

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._sources

    def _message(self) -> Message:
        return message_of(self._sources)


class Receive(Operation):
    """Fill `outputs` from the peer's `Send`. An output of another dtype, or too short, raises `OutputError`."""

    def __init__(self, outputs: Parts, tag: int) -> None:
        self.fields = (("tag", str(tag)),)
        self.leaves = Leaves.of([*map(tensors.spec, outputs)])
        self._outputs = Outputs(outputs)
        self._tag = tag

    def communicate(self, context: CallContext) -> None:
        matcher, limit = _start(context)
        self._call = context.call
        first = matcher.take_first(self._tag)
        _, header_size, host, device = _PREFIX.unpack_from(first)
        header_end = _PREFIX.size + header_size
        header = first[_PREFIX.size : header_end] if header_size <= limit else memoryview(bytearray(header_size))
        if header_size > limit:
            _receive(context, matcher, [buffers.from_bytes(header)])

        payload = self._sink(header.tobytes(), host + device, context.current_accelerator)
        context.call.leaves = self.leaves
        if (buffers.length(payload.host), buffers.length(payload.device)) != (host, device):
            raise MalformedError("a received header is malformed: it describes other bytes than its sender announced")
        with self._outputs.writable():
            if header_size + host + device > limit:
                _receive(context, matcher, payload.host, lends=bool(self._outputs.given))
                _receive(context, matcher, payload.device, lends=bool(self._outputs.given))
                return
            buffers.fill(payload.host, first[header_end:])
            if device:
                staged = buffers.buffer_for(payload.device, CPU)
                buffers.fill([staged], first[header_end + host :])
                buffers.unpack(staged, payload.device)

    def result(self) -> Any:
        with self._outputs.writable():
            self._inbox.close(self._call, may_be_shorter=True)
        if self._outputs.copied:
            self._outputs.write_back()

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._outputs.given

    def _sink(self, header: bytes, nbytes: int, accelerator: Callable[[], torch.device]) -> Payload:
        self._inbox = Inbox(self._outputs.load(), header, nbytes, accelerator)
        return self._inbox.payload


def start_of_message(tag: int, header: bytes, nbytes: int, communicator: Communicator) -> tuple[bytes, int]:
    """For a lone CPU tensor: what `Send` puts before its bytes, and the length of the first message."""
    start = _PREFIX.pack(tag, len(header), nbytes, 0) + header
    return start, len(start) + (nbytes if len(header) + nbytes <= communicator.limits.eager_bytes(2) else 0)


def _start(context: CallContext) -> tuple[Matcher, float]:
    """The matcher, and how many bytes may follow the prefix in the first message."""
    matcher = context.communicator.matcher
    assert matcher is not None
    context.call.met = time.monotonic()
    return matcher, context.communicator.limits.eager_bytes(2) if isinstance(matcher, PeerMatcher) else math.inf


def _send(context: CallContext, matcher: Matcher, parts: Parts) -> None:
    assert isinstance(matcher, PeerMatcher)
    for batch in _batches(parts, context.communicator.limits):
        outboxes = [buffers.packed(message, CPU) for message in batch]
        with context.watchdog.translating_errors():
            matcher.link.send_data(outboxes, context.watchdog.wait)


def _receive(context: CallContext, matcher: Matcher, parts: Parts, *, lends: bool = False) -> None:
    """`lends` is for the program's own tensors, to which a backend must not write once the call has given up."""
    assert isinstance(matcher, PeerMatcher)
    for batch in _batches(parts, context.communicator.limits):
        inboxes = [buffers.buffer_for(message, CPU) for message in batch]
        with context.watchdog.translating_errors():
            if lends and isinstance(matcher.link, BackendLink):
                for inbox in inboxes:  # one at a time, since a loan may be a copy
                    with lent([inbox], with_contents=False) as loans:
                        matcher.link.receive_data(loans, context.watchdog.wait)
            else:
                matcher.link.receive_data(inboxes, context.watchdog.wait)
        for inbox, message in zip(inboxes, batch, strict=True):
            buffers.unpack(inbox, message)


def _batches(parts: Parts, limits: Limits) -> Iterator[Sequence[Parts]]:
    """The parts of each message, in batches that need less than two chunks of scratch memory.

    Scratch memory is needed to pack small or strided tensors, and to stage accelerator data through the host.
    """
    messages = list(buffers.chunks([part for part in parts if part.nbytes < limits.packed], limits.chunk))
    for part in parts:
        if part.nbytes >= limits.packed:
            messages += buffers.chunks([part], limits.chunk)
    batch: list[Parts] = []
    scratch = 0
    for message in messages:
        batch.append(message)
        is_sent_in_place = len(message) == 1 and message[0].is_cpu and message[0].is_contiguous()
        scratch += 0 if is_sent_in_place else buffers.length(message)
        if scratch >= limits.chunk:
            yield batch
            batch, scratch = [], 0
    if batch:
        yield batch
