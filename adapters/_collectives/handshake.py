"""The exchange with which every collective starts.

Each member sends each other member a prefix with the call's fingerprint. The prefix has the same form for every
collective, so members that disagree still complete the exchange, and all of them find out. After the prefix come the
member's metadata (the same for all peers), and the header and payload of its message for that peer. They are sent
eagerly if they fit, so that a small call takes one round. What does not fit follows in further rounds.

`Handshake` is the general form. `exchange_payloads` is a short cut for calls whose sizes all members know, and
`try_steps` is its counterpart on one host.

The exchange costs a message for each member. So a large group first all-reduces the fingerprint, and goes on to
the exchange only in calls that need to hear from every member.
"""

import json
import math
import struct
from collections.abc import Sequence
from time import monotonic
from typing import NoReturn

import msgspec
import torch

from .._communicator.mismatch import CallDescription, disagreement, mismatch
from .._errors import MalformedError, read_json
from .._transport import buffers
from .._transport.buffers import ALIGNMENT, Parts
from .._transport.interface import CPU
from .._transport.shm_steps import Kind, Route, Step
from .channel import Channel
from .message import NO_MESSAGE, Message, Payload


class _Prefix(msgspec.Struct):
    fingerprint: bytes
    metadata: int  # its length
    header: int
    # The most bytes that the sender has for any peer. From these three all members derive the further rounds.
    most_text: int  # of metadata and header
    most_host: int
    most_device: int
    needs_packing: bool  # whether its device payload for any peer is more than one contiguous tensor


_PREFIX = struct.Struct("<16s5Q?7x")
_START = _PREFIX.size

# Payloads are reduced where they arrive, so each part of a message is padded to the widest dtype.
_PADDING = [bytes(-size % ALIGNMENT) for size in range(ALIGNMENT)]
_NO_BYTES = memoryview(b"")
_OVERHEAD = _START + 3 * ALIGNMENT


def empty_handshake(channel: Channel) -> None:
    """The handshake of a call that has nothing to send with it."""
    if channel.is_large:
        all_reduce_fingerprints(channel)
    elif not (channel.shared and try_steps(channel, ())):
        exchange_payloads(channel, (), 0)


def try_steps(channel: Channel, steps: Sequence[Step]) -> bool:
    """Run steps through shared memory, with an empty handshake in their first round.

    Returns False if a member has sent another prefix. The handshake then has to be made in the usual way.
    """
    steps = steps or [channel.step(Kind.MOVE, [Route() for _ in range(channel.size)], is_shared=True)]
    prefix = _PREFIX.pack(channel.call.signature.fingerprint, 0, 0, 0, 0, 0, False)
    for route in steps[0].routes:
        route.header = route.expected = prefix
    if channel.run(steps):
        return True
    for route in steps[0].routes:
        route.header = route.expected = b""
    return False


def exchange_payloads(channel: Channel, parts: Parts, size: int) -> Sequence[memoryview]:
    """The handshake of a small group that also sends every peer `parts`: none, or the `size` in the signature.

    Members that agree then send identical prefixes. Returns each member's payload.
    """
    prefix = _PREFIX.pack(channel.call.signature.fingerprint, 0, 0, 0, size, 0, False)
    data = bytearray(prefix)
    buffers.append(data, parts)
    data += _PADDING[size % ALIGNMENT]
    payloads = channel.exchange([data] * channel.size, _OVERHEAD + channel.eager_bytes)
    payloads[channel.position] = own = memoryview(data)
    channel.call.met = monotonic()
    for member, received in enumerate(payloads):
        if received is not own and received[:_START].tobytes() != prefix:
            _raise_mismatch(channel)
        payloads[member] = received[_START:]
    return payloads


def all_reduce_fingerprints(channel: Channel, *lengths: int) -> Sequence[int]:
    """How a large group starts a call. Also returns the maximum, over the members, of each of up to two `lengths`."""
    words = struct.unpack("<2q", channel.call.signature.fingerprint)
    mine = [*words, *(~word for word in words), *lengths, 0, 0][:6]
    greatest = torch.tensor(mine, dtype=torch.int64, device=CPU)
    channel.all_reduce(greatest, "max")
    channel.has_compared_fingerprints, channel.call.met = True, monotonic()
    found = greatest.tolist()
    # The complements give the minimum. If any two members differ, no member has both the maximum and the minimum.
    if found[:4] != mine[:4]:
        _raise_mismatch(channel)
    return found[4:]


def _before_payload(message: bytearray | memoryview, limit: int) -> bytes:
    prefix = _Prefix(*_PREFIX.unpack_from(message))
    text = prefix.metadata + prefix.header if prefix.most_text <= limit else 0
    return bytes(message[: _START + text + -text % ALIGNMENT])


def _raise_mismatch(channel: Channel) -> NoReturn:
    """All members know by now that they disagree, so they take one more round to tell each other what they called."""
    call = channel.call
    leaves = call.describe_leaves() if call.describe_leaves else {}
    mine = json.dumps([call.name, call.group.ranks, dict(call.fields), str(call.site), leaves]).encode()
    everyones = Handshake(channel, metadata=mine, compares=False).metadata
    descriptions = [read_json(each, CallDescription, "a member's call") for each in everyones]
    raise mismatch(call, *disagreement(call.group.ranks, descriptions))


class Handshake:
    """The constructor communicates, and raises `MismatchError` on every member unless all have the same signature.

    Afterwards `metadata` and `headers` hold each member's, and `receive_payloads` completes the transfer.
    All lists are in group order.
    """

    has_payloads = False  # whether any member sends one to a peer
    # Whether some member's sinks on the GPU may be strided, or may lie differently from the others'. That decides which
    # collective is launched, so all members must set it alike, before `receive_payloads`.
    has_irregular_sinks = False

    _routes: Sequence[Route] = ()  # the exchange as a step, if the call's steps are being recorded

    # Deferred data did not fit in the exchange. These are the most such bytes that any member has for one peer.
    _deferred_text = _deferred_host = _deferred_device = 0

    def __init__(
        self,
        channel: Channel,
        messages: Sequence[Message] = (),
        metadata: bytes = b"",
        *,
        root: int | None = None,
        compares: bool = True,
    ) -> None:
        """Pass `root` if only that member sends, and sends every peer the same. A large group then has no metadata."""
        self._channel = channel
        self._messages = messages or (NO_MESSAGE,) * channel.size
        if channel.is_large and root is not None:
            self._broadcast_header(root)
            return
        if channel.is_large and not channel.has_compared_fingerprints:
            all_reduce_fingerprints(channel)
        fingerprint = channel.call.signature.fingerprint if compares else bytes(16)
        agrees = self._read(self._exchange(fingerprint, metadata), fingerprint)
        channel.call.met = monotonic()
        if not agrees:
            _raise_mismatch(channel)
        if self._deferred_text:
            self._receive_deferred_texts(metadata)
        self.metadata[channel.position] = metadata
        self.headers[channel.position] = self._messages[channel.position].header

    def max_bytes_from(self, member: int) -> float:
        """The largest payload that a header from this member may describe."""
        prefix = self._prefixes[member]
        return math.inf if member == self._channel.position else prefix.most_host + prefix.most_device

    def receive_payloads(self, sinks: Sequence[Payload], root: int | None = None, *, is_gather: bool = False) -> None:
        """Fill `sinks[i]` with peer i's payload.

        Pass `root` if only that member sends, or `is_gather` if all do. Either way, all peers get the same payload.
        In a gather, this rank's own sink must be filled already, so that NCCL can gather in place.
        """
        channel, me, eager = self._channel, self._channel.position, self._eager_payloads
        for peer, payload in enumerate(eager):
            if payload is not None and peer != me and sinks[peer].host:
                buffers.fill(sinks[peer].host, payload)
        for member, route in enumerate(self._routes):
            sent, sink = self._messages[member].payload, sinks[member]
            if member == me:  # the caller has copied it
                route.send, route.receive = sent.host + sent.device, sink.host + sink.device
            else:
                route.send = sent.host if eager[me] is not None else ()
                route.receive = sink.host if eager[member] is not None else ()
        if not (self._deferred_host or self._deferred_device):
            return
        sources = [message.payload for message in self._messages]
        if root is not None:
            shared = sources[root] if me == root else sinks[root]
            channel.broadcast(shared.host if eager[root] is None else (), root)
            channel.broadcast(shared.device, root, on_device=True)
            return
        channel.all_to_all_in_chunks(
            [source.host if eager[me] is None else () for source in sources],
            [sink.host if payload is None else () for payload, sink in zip(eager, sinks, strict=True)],
            self._deferred_host,
            is_gather=is_gather,
        )
        channel.all_to_all_in_chunks(
            [source.device for source in ([sinks[me]] * channel.size if is_gather else sources)],
            [sink.device for sink in sinks],
            self._deferred_device,
            on_device=True,
            is_gather=is_gather,
            are_lone=not (self.has_irregular_sinks or any(prefix.needs_packing for prefix in self._prefixes)),
        )

    def payloads(self, size: int) -> list[memoryview]:
        """Return every member's payload, if each is `size` bytes on the host. Use it instead of `receive_payloads`."""
        me, eager = self._channel.position, self._eager_payloads
        payloads = [
            payload or memoryview(bytearray(0 if member == me else size)) for member, payload in enumerate(eager)
        ]
        if self._deferred_host:
            deferred = [[buffers.from_bytes(each)] if eager[m] is None else [] for m, each in enumerate(payloads)]
            self.receive_payloads([Payload(parts, []) for parts in deferred])
        if not eager[me]:
            buffers.append(own := bytearray(), self._messages[me].payload.host)
            payloads[me] = memoryview(own)
        return payloads

    def _broadcast_header(self, root: int) -> None:
        """How a broadcast starts in a large group, without a message for each member."""
        channel, own = self._channel, self._messages[self._channel.position]
        own_size = buffers.length([*own.payload.host, *own.payload.device])
        header_size, self._deferred_host = all_reduce_fingerprints(channel, len(own.header), own_size)
        header = bytearray(own.header or header_size)
        channel.broadcast([buffers.from_bytes(header)], root)
        self.has_payloads = True
        self.metadata = [b""] * channel.size
        self.headers = [bytes(header) if member == root else b"" for member in range(channel.size)]
        self._prefixes = [_Prefix(b"", 0, 0, 0, self._deferred_host, 0, False)] * channel.size
        self._eager_payloads: list[memoryview | None] = [None] * channel.size  # None where it is still to come

    def _exchange(self, fingerprint: bytes, metadata: bytes) -> list[memoryview]:
        channel, messages = self._channel, self._messages
        me, limit = channel.position, channel.eager_bytes
        text = host = device = 0
        needs_packing = False
        previous = NO_MESSAGE  # one message often goes to every peer, and is then measured and serialised once
        for peer, message in enumerate(messages):
            if message is not previous and peer != me:
                previous, payload = message, message.payload
                text = size if (size := len(message.header)) > text else text
                host = max(host, buffers.length(payload.host)) if payload.host else host
                if payload.device:
                    device = max(device, buffers.length(payload.device))
                    needs_packing |= len(payload.device) > 1 or not payload.device[0].is_contiguous()
        text += len(metadata) if channel.size > 1 else 0

        outgoing, data, serialised = [], bytearray(), None
        for peer, message in enumerate(messages):
            if message is not serialised and peer != me:
                serialised, header = message, message.header
                data = bytearray(
                    _PREFIX.pack(fingerprint, len(metadata), len(header), text, host, device, needs_packing)
                )
                if 0 < text <= limit:
                    data += metadata + header + _PADDING[(len(metadata) + len(header)) % ALIGNMENT]
                if host and text + host <= limit:
                    buffers.append(data, message.payload.host)
                    data += _PADDING[len(data) % ALIGNMENT]
            outgoing.append(data)

        received = channel.exchange(outgoing, _OVERHEAD + limit)
        if channel.shared and channel.shared.recording is not None:
            self._routes = [
                Route() if member == me else Route((), (), _before_payload(sent, limit), _before_payload(got, limit))
                for member, (sent, got) in enumerate(zip(outgoing, received, strict=True))
            ]
            is_shared = len({id(sent) for member, sent in enumerate(outgoing) if member != me}) == 1
            channel.shared.recording.append(channel.step(Kind.EXCHANGE, self._routes, is_shared=is_shared))
        is_reusable = messages[me] is serialised
        received[me] = memoryview(
            data if is_reusable else _PREFIX.pack(fingerprint, 0, 0, text, host, device, needs_packing)
        )
        return received

    def _read(self, received: Sequence[memoryview], fingerprint: bytes) -> bool:
        """Take each member's message apart. Returns whether all have this fingerprint."""
        limit, size, agrees = self._channel.eager_bytes, len(received), True
        self.metadata, self.headers = [b""] * size, [b""] * size
        self._prefixes = []
        self._eager_payloads = [_NO_BYTES] * size
        for member, data in enumerate(received):
            prefix = _Prefix(*_PREFIX.unpack_from(data)) if len(data) >= _START else None
            if prefix is None or prefix.metadata + prefix.header > prefix.most_text:
                raise MalformedError("a member's handshake is malformed")
            self._prefixes.append(prefix)
            agrees &= prefix.fingerprint == fingerprint
            text, host, device = prefix.most_text, prefix.most_host, prefix.most_device
            middle = _START + prefix.metadata
            end = middle + prefix.header
            if text > limit:
                self._deferred_text = max(self._deferred_text, text)
            elif text and member != self._channel.position:
                if prefix.metadata:
                    self.metadata[member] = data[_START:middle].tobytes()
                self.headers[member] = data[middle:end].tobytes()
            if host or device:
                self.has_payloads, self._deferred_device = True, max(self._deferred_device, device)
                if text + host <= limit:
                    self._eager_payloads[member] = data[end + -end % ALIGNMENT :]
                else:
                    self._eager_payloads[member], self._deferred_host = None, max(self._deferred_host, host)
        return agrees

    def _receive_deferred_texts(self, metadata: bytes) -> None:
        channel = self._channel
        deferred = {
            member: bytearray(prefix.metadata + prefix.header)
            for member, prefix in enumerate(self._prefixes)
            if prefix.most_text > channel.eager_bytes
        }
        sends = [[buffers.from_bytes(bytearray(metadata + each.header))] for each in self._messages]
        receives = [
            [buffers.from_bytes(deferred[member])] if member in deferred else [] for member in range(channel.size)
        ]
        channel.all_to_all_in_chunks(
            sends if channel.position in deferred else [()] * len(sends), receives, self._deferred_text
        )
        for member, text in deferred.items():
            middle = self._prefixes[member].metadata
            self.metadata[member], self.headers[member] = bytes(text[:middle]), bytes(text[middle:])
