"""From one layout of a value to another.

The handshake tells every rank what the source's pieces and the tensors of `out` are. It also brings the skeleton, which
is the value without its tensors: from the first rank of a layout, or from each rank of a plain group. If a function
gives the placements of new results, a second handshake tells every rank what it returned.

A small redistribution usually repeats the previous one between the same layouts. So each rank guesses that it does, and
sends its data eagerly along the previous routes. If all have guessed right, the call is done in one round.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._cache import Cache
from .._collectives import tensors
from .._collectives.channel import Channel
from .._collectives.handshake import Handshake
from .._collectives.message import NO_MESSAGE, NO_PAYLOAD, Message, Payload
from .._communicator.call import Leaves
from .._communicator.mismatch import mismatch
from .._communicator.operation import CallContext, Operation
from .._communicator.streams import on_accelerator
from .._errors import summarize
from .._signals import reraise_if_from_handler
from .._transport.interface import EMPTY
from .._values.decoding import Decoder
from .._values.encoding import NOTHING, Encoded, encode
from .._values.nest import leaves_of
from . import dtensors, places
from .metadata import MisfitError, Target, agreed_targets, describe_targets
from .pieces import Pieces, Side, refuse_partial
from .plan import Plan, SourceLayout, into_out, read_source, to_layout
from .transfer import Transfer

_GUESS = b"guess"  # starts the header of a guessed message; no encoded value's header starts with it
_SEPARATOR = b"\0"  # between the metadata of the value and of `out`; JSON never holds it

_sources: Cache[SourceLayout] = Cache()
_plans: Cache[Plan] = Cache()
_guesses: Cache[tuple[bytes, Plan]] = Cache()  # by what this rank knows before the handshake


class Redistribution(Operation):
    is_differentiable = may_launch = True
    _unreadable: Exception | None = None
    _source: Pieces | None = None
    _target: Pieces | None = None
    _skeleton: Encoded = NOTHING
    _results: Sequence[torch.Tensor] = ()
    _in_skeletons: Sequence[torch.Tensor] = ()  # the accelerator tensors inside the objects that have arrived

    def __init__(
        self, value: Any, src: Side, dst: Side, grad: Side | None, out: Any, me: int, strict: bool, allow_pickle: bool
    ) -> None:
        self._src = src
        self._dst = dst
        self._grad = grad or dst
        self._out = out
        self._me = me
        self._strict = strict
        self._allow_pickle = allow_pickle
        fields = {"src": src, "dst": dst, "grad": grad, "strict": None if strict else False}
        self.fields = tuple((name, str(given)) for name, given in fields.items() if given is not None)
        self._has_function = callable(dst.placements) or callable(self._grad.placements)
        if isinstance(dst.placements, tuple):
            refuse_partial(dst.placements)
        if out is not None and me in dst.grid.ranks:
            self._target = Pieces(out, dst, src, me, is_out=True, may_track=False)
        self.is_source = me in src.grid.ranks
        may_track = dst.is_layout and not self._target
        if self.is_source:
            self._source = Pieces(value, src, src, me, is_out=False, may_track=may_track)
            self.grad_inputs = [*self._source.tensors.values()]
            self._encode_skeleton(self._source)
        elif may_track:  # even outside the source the value is an input: backward must reach the call that produced it
            found = places.take_apart(value, is_layout=src.is_layout).map(_input)
            self.grad_inputs = [each for each in found if each is not None]
        if recorded := self._source or self._target:
            held = [*recorded.tensors.values()]
            self.leaves = Leaves.of([*map(tensors.spec, held)])
        self._metadata = _SEPARATOR.join(side.metadata if side else b"" for side in (self._source, self._target))

    def communicate(self, context: CallContext) -> None:
        channel = Channel(context)
        # Guessing needs all placements to be known in advance, and no skeleton to occupy the handshake's messages.
        may_guess = self._src.is_layout and not (self._skeleton.header or self._has_function or self._target)
        key = (self._me, self._metadata, self.fields)
        previous = _guesses.get(key)
        guess = self._guessed_messages(channel, *previous) if previous and may_guess else None
        skeletons = self._skeleton_messages(channel)
        handshake = Handshake(channel, guess or skeletons, self._metadata)
        self._receive_skeletons(channel, handshake, skeletons[channel.position])
        try:
            self._find_plan(channel, handshake)
        except MisfitError as misfit:
            had = [misfit.had.get(rank, "") for rank in context.call.group.ranks]
            raise mismatch(context.call, misfit.problem, had) from None
        transfer = Transfer(channel, self._plan.there, _along(self._plan, self._source))
        if self._is_in_place:
            transfer.into(_along(self._plan, self._target))
            return
        header = _GUESS + self._found.digest
        if may_guess and previous != (header, self._plan):
            _guesses.put(key, (header, self._plan), self._plan.size)
        all_guessed_right = set(handshake.headers) == {header}
        self._results = transfer.into_new(handshake if all_guessed_right else None)
        if self._plan.tracked:
            self._prepare_backward(self._plan)

    def result(self) -> Any:
        if self._is_in_place and not self._target:
            return self._out
        if self._unreadable:
            raise self._unreadable
        if self._target:
            return self._out_with_other_leaves(self._target)
        leaves = list(self._structure.leaves)
        for index, route in zip(self._indices(self._plan.results), self._plan.results.values(), strict=True):
            leaves[index] = self._results[route]
        return (self._source.nest if self._source and self._src.is_layout else self._structure).rebuild(leaves)

    def arguments(self) -> Iterable[torch.Tensor]:
        return [*self.grad_inputs, *self._skeleton.tensors, *(self._target.tensors.values() if self._target else ())]

    def received(self, result: Any) -> Iterable[object]:
        arrived = on_accelerator([*self._results, *self._in_skeletons])
        return [*arrived, *leaves_of(result)] if arrived else ()

    def _encode_skeleton(self, source: Pieces) -> None:
        src, dst = self._src, self._dst
        all_know_it = src.is_layout and (source.nest.is_leaf or set(dst.grid.ranks) <= set(src.grid.ranks))
        if len(source.tensors) < len(source.nest.leaves) or (dst.is_layout and not all_know_it):
            skeleton = places.skeleton_of(source.nest, is_layout=src.is_layout)
            self._skeleton = encode(skeleton, allow_pickle=self._allow_pickle)

    def _skeleton_messages(self, channel: Channel) -> list[Message]:
        if not self._skeleton.header or (self._src.is_layout and self._me != self._src.grid.ranks[0]):
            return [NO_MESSAGE] * channel.size
        message = self._skeleton.message()
        if self._src.is_layout or self._dst.is_layout:
            return [message] * channel.size
        receivers = set(self._dst.grid.ranks)
        return [message if rank in receivers else NO_MESSAGE for rank in channel.call.group.ranks]

    def _receive_skeletons(self, channel: Channel, handshake: Handshake, own: Message) -> None:
        """Sets `_structure` to the merged skeletons. None is sent where the receivers need none."""
        positions = {rank: position for position, rank in enumerate(channel.call.group.ranks)}
        senders = [positions[rank] for rank in self._src.grid.ranks[: 1 if self._src.is_layout else None]]
        headers = {member: each for member in senders if (each := handshake.headers[member])}
        decoders = {member: Decoder(each) for member, each in headers.items() if not each.startswith(_GUESS)}
        for member, decoder in decoders.items():
            decoder.allocate(handshake.max_bytes_from(member), channel.accelerator)
            self._in_skeletons = [*self._in_skeletons, *decoder.payload.device]
        if decoders or not self._src.is_layout:
            sinks = [decoders[member].payload if member in decoders else NO_PAYLOAD for member in range(channel.size)]
            handshake.receive_payloads(sinks, senders[0] if self._src.is_layout else None)
        if channel.position in decoders:
            decoders[channel.position].payload.copy_from(own.payload)
        if self._source and not decoders:
            self._structure = self._source.nest
            return
        # Most ranks send the same skeleton, and one without buffers is all in its header.
        distinct = {member if decoder.specs else headers[member]: decoder for member, decoder in decoders.items()}
        try:
            values = [each.value(self._allow_pickle, self._skeleton.local_classes) for each in distinct.values()]
            self._merged = functools.reduce(places.merged, values, None)
            self._structure = places.take_apart(self._merged, is_layout=self._src.is_layout)
        except Exception as error:  # raised later, once this rank has done its part for the others
            reraise_if_from_handler(error)
            self._unreadable = error

    def _find_plan(self, channel: Channel, handshake: Handshake) -> None:
        src, dst = self._src, self._dst
        texts = zip(channel.call.group.ranks, handshake.metadata, strict=True)
        metadata = {rank: text.partition(_SEPARATOR) for rank, text in texts}
        values = {rank: metadata[rank][0] for rank in src.grid.ranks}
        key = (src.layout, *values.items())
        if not (found := _sources.get(key)):
            found = read_source(values, src.layout)
            _sources.put(key, found, found.size)
        self._found = found

        # What the destination's ranks say: the tensors of `out`, or the placements that their function gave.
        wanted = {rank: metadata[rank][2] for rank in dst.grid.ranks}
        self._is_in_place = any(wanted.values()) or not dst.is_layout
        if self._has_function and not self._is_in_place:
            own = describe_targets(self._own_targets()) if self._me in wanted else b""
            texts = zip(channel.call.group.ranks, Handshake(channel, metadata=own).metadata, strict=True)
            wanted = {rank: text for rank, text in texts if text}
        plan_key = (found, self.fields, *wanted.values())  # the fields spell out the call's other arguments
        if not (plan := _plans.get(plan_key)):
            if self._is_in_place:
                plan = into_out(found, wanted, dst.layout, self._strict)
            elif self._has_function:
                plan = to_layout(found, dst.grid, agreed_targets([*found.sources], wanted))
            else:
                target = (dst.place((), 0), self._grad.place((), 0))
                plan = to_layout(found, dst.grid, [target] * len(found.sources))
            _plans.put(plan_key, plan, plan.size + sum(map(len, wanted.values())))
        self._plan = plan

    def _own_targets(self) -> Sequence[Target] | str:
        if self._unreadable:
            return summarize(self._unreadable)
        paths = self._structure.paths()
        targets = []
        try:
            for index, source in zip(self._indices(self._found.sources), self._found.sources.values(), strict=True):
                leaf = (paths[index], len(source.tiling.box))
                wanted = refuse_partial(self._dst.place(*leaf))
                targets.append((wanted, wanted if self._grad is self._dst else self._grad.place(*leaf)))
        except Exception as error:
            reraise_if_from_handler(error)
            return summarize(error)
        return targets

    def _guessed_messages(self, channel: Channel, header: bytes, plan: Plan) -> list[Message] | None:
        payloads = Transfer(channel, plan.there, _along(plan, self._source)).eager_messages()
        return [Message(header, Payload([payload], [])) for payload in payloads] if payloads else None

    def _prepare_backward(self, plan: Plan) -> None:
        """`tracked` gets the index in `inputs` to which each gradient goes back, or -1 where this rank has none."""
        inputs = {place: index for index, place in enumerate(self._source.tensors if self._source else ())}
        self.tracked = [
            inputs[plan.places[index]] if self._me in back.target.held else -1
            for index, back in zip(plan.tracked, plan.back, strict=True)
        ]
        self.there = tuple(plan.there[index] for index in plan.tracked)
        self.back = plan.back
        self.grad_outputs = [self._results[index] for index in plan.tracked]

    def _out_with_other_leaves(self, target: Pieces) -> Any:
        out = self._out
        others = target.places.leaves.keys() - target.tensors.keys() - self._found.sources.keys()
        if others := others & self._found.columns.keys():
            paths = target.nest.paths()
            for place, index in zip(others, self._indices(others), strict=True):
                out = places.replaced(out, paths[target.places.leaves[place]], self._structure.leaves[index])
        return out

    def _indices(self, wanted: Collection[str]) -> list[int]:
        """Where these of the source's places are among the leaves of `_structure`."""
        known: Mapping[str, int]
        if self._src.is_layout:
            known = {place: index for index, place in enumerate(self._found.columns)}
        else:
            known = places.places_of(self._merged, self._structure).leaves
        if lost := next((place for place in wanted if place not in known), None):
            raise TypeError(f"a key of value{lost} reads otherwise on this rank; use strings or numbers as keys")
        return [known[place] for place in wanted]


def _along(plan: Plan, side: Pieces | None) -> list[torch.Tensor]:
    """This rank's tensor for each route, or an empty one."""
    held = side.tensors if side else {}
    return [tensors.plain(held[place]) if place in held else EMPTY for place in plan.places]


def _input(leaf: Any) -> torch.Tensor | None:
    return dtensors.local_tensor(leaf, is_tracked=tensors.is_tracked(leaf)) if isinstance(leaf, torch.Tensor) else None
