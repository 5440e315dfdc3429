"""The collectives that only move tensors: broadcast, gather, all_gather, scatter and all_to_all."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import torch

from .._communicator.call import Leaves
from .._communicator.operation import CallContext, Operation
from .._errors import MalformedError
from .._transport import buffers
from .._transport.buffers import Parts
from .._transport.shm_steps import Kind, Route
from . import tensors
from .channel import Channel
from .handshake import Handshake, empty_handshake, exchange_payloads, try_steps
from .message import NO_MESSAGE, NO_PAYLOAD, Inbox, Message, Payload, message_of
from .outputs import Outputs
from .plan import Plan, plan_for


class Broadcast(Operation):
    """Overwrite `outputs` with those of the member at position `root`. The other arguments are as for `Reduce`."""

    returned: Any = None

    def __init__(self, outputs: Parts, root: int, *, checks: bool = True, plan: Plan | None = None) -> None:
        plan = plan or plan_for(tuple(map(tensors.spec, outputs)), compares_shapes=False)
        self.fields, self.leaves = plan.fields, plan.leaves
        self.may_launch = plan.has_device_tensors
        self._outputs = Outputs(outputs)
        self._root = root
        self._plan = plan
        self._checks = checks

    def communicate(self, context: CallContext) -> None:
        channel = Channel(context)
        parts, root = self._outputs.load(), self._root
        self._is_root = channel.position == root
        if channel.shared and not self._plan.has_device_tensors:
            routes = [Route(parts if self._is_root else ()) for _ in range(channel.size)]
            routes[root] = Route((), () if self._is_root else parts)
            if not try_steps(channel, [channel.step(Kind.MOVE, routes, is_shared=True)]):
                empty_handshake(channel)
                raise MalformedError("a member's handshake is malformed")
            return
        if self._plan.host_bytes <= channel.max_eager_call:
            payloads = exchange_payloads(channel, parts if self._is_root else (), int(self._plan.host_bytes))
            if not self._is_root:
                buffers.fill(parts, payloads[root])
            return
        if self._checks:
            empty_handshake(channel)
        payload = Payload.of(parts)
        with self._outputs.writable():
            channel.broadcast(payload.host, root)
            channel.broadcast(payload.device, root, on_device=True)

    def result(self) -> Any:
        if self._outputs.copied and not self._is_root:
            self._outputs.write_back()
        return self.returned

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._outputs.given


class Move(Operation):
    """Sends each member a message, whose header tells it what is coming. A rank's message to itself is copied."""

    may_launch = True
    metadata = b""  # sent to every member too
    _only_sender: int | None = None  # the position of a member that sends all peers the same, while they send nothing
    _is_all_gather = False  # whether each member sends all peers the same

    def communicate(self, context: CallContext) -> None:
        self._move(Channel(context))

    def _move(self, channel: Channel) -> Handshake:
        messages = self._messages(channel)
        handshake = Handshake(channel, messages, self.metadata, root=self._only_sender)
        if sinks := self._sinks(channel, handshake):
            sinks[channel.position].copy_from(messages[channel.position].payload)
            handshake.receive_payloads(sinks, self._only_sender, is_gather=self._is_all_gather)
        return handshake

    @abstractmethod
    def _messages(self, channel: Channel) -> Sequence[Message]:
        """One for each member."""

    @abstractmethod
    def _sinks(self, channel: Channel, handshake: Handshake) -> Sequence[Payload]:
        """Where each member's payload is to go. It may be empty if there are no payloads."""


class AllToAll(Move):
    """Send `inputs[i]` to member i, and fill `outputs[i]` from member i. A gather or a scatter leaves most empty.

    Shapes may differ. An output with another dtype or count raises `OutputError`, on this rank only.
    """

    def __init__(self, inputs: Sequence[Parts], outputs: Sequence[Parts]) -> None:
        self._sources = inputs
        self._counts = [*map(len, outputs)]
        self._outputs = Outputs([*chain.from_iterable(outputs)])
        sent = inputs[0] if self._is_all_gather else [*chain.from_iterable(inputs)]
        self.leaves = Leaves.of([*map(tensors.spec, sent)])

    def communicate(self, context: CallContext) -> None:
        self._call = context.call
        loaded = iter(self._outputs.load())
        self._loaded = [[*islice(loaded, count)] for count in self._counts]
        with self._outputs.writable():
            self._move(Channel(context))

    def result(self) -> None:
        with self._outputs.writable():
            for inbox in self._inboxes.values():
                inbox.close(self._call)
        if self._outputs.copied:
            self._outputs.write_back()

    def arguments(self) -> Iterable[torch.Tensor]:
        return chain(*self._sources, self._outputs.given)

    def _messages(self, channel: Channel) -> Sequence[Message]:
        me = channel.position
        if self._is_all_gather:
            return [self._message(self._sources[me], self._loaded[me])] * channel.size
        return [self._message(parts, self._loaded[me] if i == me else ()) for i, parts in enumerate(self._sources)]

    def _message(self, parts: Parts, own: Parts) -> Message:
        """`own` has the outputs that this message is copied to, if it is this rank's to itself."""
        if not parts:
            return NO_MESSAGE
        unaliased = self._outputs.unaliased
        return message_of([*map(unaliased, parts, own)] if len(own) == len(parts) else [*map(unaliased, parts)])

    def _sinks(self, channel: Channel, handshake: Handshake) -> Sequence[Payload]:
        self._inboxes = {
            member: Inbox(self._loaded[member], header or b"[]", handshake.max_bytes_from(member), channel.accelerator)
            for member, header in enumerate(handshake.headers)
            if header or self._loaded[member]
        }
        return [self._inboxes[m].payload if m in self._inboxes else NO_PAYLOAD for m in range(channel.size)]


class AllGather(AllToAll):
    """Fill `outputs[i]` with member i's `inputs`. The members must agree on the outputs' dtypes and counts."""

    _is_all_gather = True

    def __init__(self, inputs: Parts, outputs: Sequence[Parts]) -> None:
        super().__init__([inputs] * len(outputs), outputs)
        self.fields = plan_for(tuple(map(tensors.spec, self._outputs.given)), compares_shapes=False).fields
        self.may_launch = not all(each.is_cpu for each in (*inputs, *self._outputs.given))

    def _sinks(self, channel: Channel, handshake: Handshake) -> Sequence[Payload]:
        handshake.has_irregular_sinks = True  # one member's outputs may be parts of one tensor, and another's not
        return super()._sinks(channel, handshake)
