"""A value in the form in which it is sent."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
import torch

from .._transport import buffers


class Payload(msgspec.Struct):
    """Contiguous tensors whose bytes are sent. Accelerator data is kept apart, since it may take another route."""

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
