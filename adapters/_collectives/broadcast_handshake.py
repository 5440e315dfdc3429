"""How a broadcast starts in a large group, without a message for each member."""

from __future__ import annotations

from collections.abc import Sequence

from .._transport import buffers
from .._values.message import Message, Payload
from .channel import Channel
from .handshake import compare_fingerprints


class BroadcastHandshake:
    """Replaces `Handshake` when only the root has a message, and sends the same one to every peer."""

    metadata: Sequence[bytes] = ()
    has_payloads = True

    def __init__(self, channel: Channel, message: Message, root: int) -> None:
        self._channel, self._payload = channel, message.payload
        payload_size = buffers.length([*message.payload.host, *message.payload.device])
        header_size, self._max_bytes = compare_fingerprints(channel, len(message.header), payload_size)
        header = bytearray(message.header or header_size)
        channel.broadcast([buffers.from_bytes(header)], root)
        self.headers = [bytes(header) if member == root else b"" for member in range(channel.size)]

    def max_bytes_from(self, member: int) -> float:
        return self._max_bytes

    def receive_payloads(self, sinks: Sequence[Payload], root: int | None, *, is_gather: bool) -> None:
        assert root is not None
        payload = self._payload if self._channel.position == root else sinks[root]
        self._channel.broadcast(payload.host, root)
        self._channel.broadcast(payload.device, root, on_device=True)
