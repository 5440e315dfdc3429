"""broadcast, gather, all_gather, scatter, all_to_all, send and recv of any values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set, Sized
from itertools import accumulate, islice, repeat
from typing import Any

import torch

from .._collectives import tensors, transforms
from .._collectives.channel import Channel
from .._collectives.handshake import Handshake
from .._collectives.message import NO_MESSAGE, NO_PAYLOAD, Message, Payload
from .._collectives.move import Move
from .._collectives.point_to_point import Receive, Send
from .._communicator.call import Leaves
from .._communicator.operation import CallContext
from .._communicator.ranks import ResolvedGroup
from .._communicator.streams import on_accelerator
from .._transport import buffers
from .._transport.limits import Limits
from .concatenation import Concatenation, DirectJoin
from .decoding import Decoder
from .encoding import NOTHING, Encoded, encode
from .nest import leaves_of

_REQUIRES_GRAD = b"grad"  # the handshake metadata of a member that sends a tensor that requires grad


class MoveValues(Move):
    """Sends each member a value. The value that a rank sends itself is copied too, so no result aliases an input."""

    is_differentiable = True
    _receiver: int | None = None  # if a single value goes to one member and not to all
    _direct: DirectJoin | None = None  # if a gather receives pieces straight into its result

    def __init__(self, values: Sequence[Encoded], allow_pickle: bool) -> None:
        """`values` has one for each member, or a single one."""
        self._values, self._allow_pickle = values, allow_pickle
        specs, self.grad_inputs, self._local_classes = values[0].specs, values[0].tracked, values[0].local_classes
        if len(values) > 1:
            specs = [spec for value in values for spec in value.specs]
            self.grad_inputs = [tensor for value in values for tensor in value.tracked]
            self._local_classes = {name: kind for value in values for name, kind in value.local_classes.items()}
        self.leaves = Leaves.of(specs)
        self.sends_tracked = bool(self.grad_inputs)
        self.metadata = _REQUIRES_GRAD if self.sends_tracked else b""

    def communicate(self, context: CallContext) -> None:
        handshake = self._move(Channel(context))
        self.grad_outputs = [tensor for decoder in self._decoders.values() for tensor in decoder.tracked]
        if not self.grad_outputs and _REQUIRES_GRAD in handshake.metadata:
            # The peers' backward needs this rank to take part, so its results must require grad too.
            self.grad_outputs = [tensor for decoder in self._decoders.values() for tensor in decoder.differentiable()]

    def result(self) -> Any:
        """The values that have arrived, in group order."""
        return [*map(Decoder.value, self._decoders.values(), repeat(self._allow_pickle), repeat(self._local_classes))]

    def arguments(self) -> Iterable[torch.Tensor]:
        return [tensor for value in self._values for tensor in value.tensors]

    def received(self, result: Any) -> Iterable[object]:
        arrived = [tensor for decoder in self._decoders.values() for tensor in decoder.payload.device]
        joined = [column.joined for column in self._direct.columns.values()] if self._direct else []
        return [*joined, *arrived, *leaves_of(result)] if arrived or on_accelerator(joined) else ()

    def outputs_by_member(self, group_size: int) -> list[int]:
        """How many of the `grad_outputs` came from each member."""
        return [len(self._decoders[m].tracked) if m in self._decoders else 0 for m in range(group_size)]

    def first_input_by_member(self, group_size: int) -> list[int]:
        """For each member, the index of the first of the `grad_inputs` that went to it."""
        starts = list(accumulate((len(value.tracked) for value in self._values[:-1]), initial=0))
        return starts if len(starts) == group_size else starts * group_size

    def _messages(self, channel: Channel) -> Sequence[Message]:
        if len(self._values) > 1:
            return [value.message() for value in self._values]
        message = self._values[0].message()
        if self._receiver is None:
            return [message] * channel.size
        return [message if member == self._receiver else NO_MESSAGE for member in range(channel.size)]

    def _sinks(self, channel: Channel, handshake: Handshake) -> Sequence[Payload]:
        self._decoders = {member: Decoder(header) for member, header in enumerate(handshake.headers) if header}
        if not (handshake.has_payloads or any(decoder.specs for decoder in self._decoders.values())):
            return ()
        sinks = [NO_PAYLOAD] * channel.size
        for member, decoder in self._decoders.items():
            if self._direct:
                self._direct.allocate(member, decoder, handshake.max_bytes_from(member), channel.accelerator)
            else:
                decoder.allocate(handshake.max_bytes_from(member), channel.accelerator)
            sinks[member] = decoder.payload
        return sinks


class AllToAllValues(MoveValues):
    def __init__(self, values: Any, group_size: int, *, allow_pickle: bool) -> None:
        super().__init__(_encode_each(values, group_size, allow_pickle), allow_pickle)


class _FromRoot(MoveValues):
    def __init__(self, encoded: Sequence[Encoded] | None, value: Any, allow_pickle: bool) -> None:
        super().__init__(encoded or [NOTHING], allow_pickle)
        if encoded is None:
            self.grad_inputs = _unsent_inputs(value)

    def result(self) -> Any:
        return super().result()[0]


class ScatterValues(_FromRoot):
    def __init__(self, values: Any, root: int, group: ResolvedGroup, *, allow_pickle: bool) -> None:
        encoded = _encode_each(values, len(group.ranks), allow_pickle) if group.position == root else None
        super().__init__(encoded, values, allow_pickle)


class BroadcastValue(_FromRoot):
    def __init__(self, value: Any, root: int, group: ResolvedGroup, *, allow_pickle: bool) -> None:
        super().__init__([_encode(value, allow_pickle)] if group.position == root else None, value, allow_pickle)
        self._only_sender = root


class GatherValues(MoveValues):
    """To the member at position `root`, or to all if that is None."""

    fields = (("dim", "None"),)
    _concatenation: Concatenation | None = None

    def __init__(self, value: Any, root: int | None, dim: Any, *, allow_pickle: bool) -> None:
        if dim is not None:
            self._concatenation = Concatenation(value, dim)
            self.fields = (("dim", str(self._concatenation.dim)),)
        self.root = self._receiver = root
        self._is_all_gather = root is None
        encoded = encode(value, allow_pickle=allow_pickle, track=torch.is_grad_enabled(), open_objects=dim is not None)
        super().__init__([encoded], allow_pickle)

    def result(self) -> Any:
        values = super().result() or None
        return self.finish(values) if self._concatenation and values and not self.grad_outputs else values

    def finish(self, result: Any) -> Any:
        return self._concatenation.apply(result) if self._concatenation else result

    def _move(self, channel: Channel) -> Handshake:
        if self._concatenation:
            self.metadata = self._concatenation.announce(self._values[0], channel.limits)
        return super()._move(channel)

    def _sinks(self, channel: Channel, handshake: Handshake) -> Sequence[Payload]:
        if self._concatenation:
            self._concatenation.check(channel.call, handshake.metadata)
            self._direct = self._concatenation.direct
            handshake.has_irregular_sinks = self._direct is not None and self._direct.is_strided_on_device
        return super()._sinks(channel, handshake)


def _encode(value: Any, allow_pickle: bool) -> Encoded:
    return encode(value, allow_pickle=allow_pickle, track=torch.is_grad_enabled())


def _encode_each(values: Any, count: int, allow_pickle: bool) -> list[Encoded]:
    unordered = isinstance(values, str | bytes | Mapping | Set)
    if unordered or not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0:
        raise TypeError(f"values must be a list with one value for each member, got a {type(values).__name__}")
    listed = list(islice(values, count + 1))
    if len(listed) != count:
        given = len(values) if isinstance(values, Sized) else len(listed) if len(listed) < count else "more"
        raise ValueError(f"values must hold {count} values, one for each member, got {given}")
    return [_encode(value, allow_pickle) for value in listed]


def _unsent_inputs(value: Any) -> list[torch.Tensor]:
    """A non-root's value is not sent, but backward must still reach the calls that produced it."""
    leaves = leaves_of(value) if value is not None and torch.is_grad_enabled() else []
    tracked = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and tensors.is_tracked(leaf)]
    for leaf in tracked:
        transforms.unwrapped(leaf)  # raises for what the call's autograd node cannot take
    return tracked


class SendValue(Send):
    def __init__(self, value: Any, tag: int, *, allow_pickle: bool) -> None:
        self._value = encode(value, allow_pickle=allow_pickle, track=True)
        super().__init__(self._value.tensors, tag, self._value.specs)

    def fits_in(self, buffered_bytes: int, limits: Limits) -> bool:
        """See `Link.buffered_bytes`."""
        room = limits.eager_bytes(2) - len(self._value.header)
        size = buffers.length(self._value.tensors)
        is_one_message = room >= 0 and self.leaves.count == 1 and size <= limits.chunk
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
        self.leaves = Leaves.of(decoder.specs)
        return decoder.payload
