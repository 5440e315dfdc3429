"""Tensors in the form in which they are sent: a header that says what they are, and then their bytes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable

import msgspec
import torch

from .._cache import cached
from .._communicator.call import Call
from .._errors import MalformedError, OutputError, read_json
from .._transport import buffers
from .._transport.buffers import Parts
from .._transport.interface import CPU
from . import tensors
from .outputs import misfit


class Payload(msgspec.Struct):
    """Tensors whose bytes are sent. Accelerator data is kept apart, since it may take another route."""

    host: list[torch.Tensor]
    device: list[torch.Tensor]

    @classmethod
    def of(cls, tensors: Iterable[torch.Tensor]) -> Payload:
        payload = cls([], [])
        for tensor in tensors:
            (payload.host if tensor.is_cpu else payload.device).append(tensor)
        return payload

    def copy_from(self, other: Payload) -> None:
        for sink, source in zip((*self.host, *self.device), (*other.host, *other.device), strict=True):
            buffers.copy(source, sink)


class Message(msgspec.Struct):
    header: bytes  # tells the receiver what the payload is; empty if it knows that already
    payload: Payload


NO_PAYLOAD = Payload([], [])
NO_MESSAGE = Message(b"", NO_PAYLOAD)

_Counts = list[tuple[bool, str, int]]  # for each tensor: whether it is on the host, its dtype, and its elements


def message_of(parts: Parts) -> Message:
    """This may copy tensors, so call it only once earlier calls have written to them."""
    return Message(_header_of(parts), Payload.of(map(tensors.resolved, parts)))


class Inbox:
    """Receives what `message_of` has made into loaded outputs. Fill `payload`, and then call `close`.

    A message that does not fit them is still received, into new tensors, so that the communicator stays usable.
    """

    def __init__(
        self, outputs: Parts, header: bytes, max_bytes: float, accelerator: Callable[[], torch.device]
    ) -> None:
        self._outputs = self._arrived = outputs
        self.payload = Payload.of(outputs)
        if header != _header_of(outputs):
            counts = read_json(header, _Counts, "a received header")
            is_valid = all(dtype in tensors.DTYPES and count >= 0 for _, dtype, count in counts)
            if not is_valid or sum(tensors.DTYPES[dtype].itemsize * count for _, dtype, count in counts) > max_bytes:
                raise MalformedError("a received header is malformed: it describes other bytes than were announced")
            self._arrived = [
                buffers.allocate([count], tensors.DTYPES[dtype], CPU if is_on_host else accelerator())
                for is_on_host, dtype, count in counts
            ]
            # By where they were sent from, which decides their route. Without an accelerator, all are on the host here.
            self.payload = Payload([], [])
            for tensor, (is_on_host, _, _) in zip(self._arrived, counts, strict=True):
                (self.payload.host if is_on_host else self.payload.device).append(tensor)

    def close(self, call: Call, *, may_be_shorter: bool = False) -> None:
        """Raise if the message does not fit. One that came from another kind of device is copied over."""
        if self._arrived is self._outputs:
            return
        if len(self._arrived) != len(self._outputs):
            raise OutputError(
                f"{call.title}: there are {len(self._outputs)} outputs, but {len(self._arrived)} tensors have arrived"
            )
        for output, arrived in zip(self._outputs, self._arrived, strict=True):
            fits = arrived.numel() <= output.numel() if may_be_shorter else arrived.numel() == output.numel()
            if output.dtype != arrived.dtype or not fits:
                raise OutputError(f"{call.title}: {misfit(output, tensors.describe(arrived))}")
            buffers.pack([arrived], output.view(-1)[: arrived.numel()])


def _header_of(parts: Parts) -> bytes:
    return _header(tuple([(each.is_cpu, each.dtype, each.numel()) for each in parts]))


@cached(lambda counts: 128 * len(counts))
def _header(counts: tuple[tuple[bool, torch.dtype, int], ...]) -> bytes:
    return json.dumps([(is_on_host, tensors.DTYPE_NAMES[dtype], count) for is_on_host, dtype, count in counts]).encode()
