"""send and recv of any value."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._collectives.message import Message, Payload
from .._collectives.point_to_point import Receive, Send
from .._communicator.call import LEAVES_RECORDED
from .._transport import buffers
from .._transport.limits import Limits
from .decoding import Decoder
from .encoding import encode


class SendValue(Send):
    def __init__(self, value: Any, tag: int, *, allow_pickle: bool) -> None:
        self._value = encode(value, allow_pickle=allow_pickle, track=True)
        super().__init__(self._value.tensors, tag, self._value.specs)

    def fits_in(self, buffered_bytes: int, limits: Limits) -> bool:
        """See `Link.buffered_bytes`."""
        room = limits.eager_bytes(2) - len(self._value.header)
        size = buffers.length(self._value.tensors)
        is_one_message = room >= 0 and self.leaf_count == 1 and size <= limits.chunk
        return size <= buffered_bytes and (size <= room or is_one_message)

    def _message(self) -> Message:
        return self._value.message()


class ReceiveValue(Receive):
    def __init__(self, tag: int, *, allow_pickle: bool) -> None:
        super().__init__((), tag)
        self._allow_pickle = allow_pickle

    def result(self) -> Any:
        for tensor in self._decoder.tracked:
            tensor.requires_grad = True  # torch.func refuses `requires_grad_()`
        return self._decoder.value(self._allow_pickle, {})

    def received(self, result: Any) -> Iterable[object]:
        return self._decoder.payload.device

    def _sink(self, header: bytes, nbytes: int, accelerator: Callable[[], torch.device]) -> Payload:
        self._decoder = decoder = Decoder(header)
        decoder.allocate(nbytes, accelerator)
        self.leaves, self.leaf_count = decoder.specs[:LEAVES_RECORDED], len(decoder.specs)
        return decoder.payload
