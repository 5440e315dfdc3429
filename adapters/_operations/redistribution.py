"""From one layout of a value to another.

The handshake tells every rank the shapes of the source's pieces, and brings the value's structure from the first
source rank. If a function gives the destination's placements, a second handshake tells every rank what it returned.

A small redistribution usually repeats the previous one between the same layouts. So each rank guesses that it does, and
sends its data eagerly along the previous routes. If all have guessed right, the call is done in one round.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._cache import Cache
from .._communicator.call import LEAVES_RECORDED
from .._communicator.watchdog import Watchdog
from .._environment.signals import reraise_if_from_handler
from .._errors.wording import summarize
from .._layouts.placements import Grid, Partial, Placements, Replicate
from .._layouts.schedule import Route
from .._layouts.tiling import BYTES_PER_RANK
from .._values import tensors
from .._values.decoding import Decoder
from .._values.encoding import NOTHING, encode
from .._values.message import NO_MESSAGE, NO_PAYLOAD, Message, Payload
from .._values.nest import Nest, Path
from . import shard_metadata
from .channel import Channel
from .handshake import Handshake
from .mismatch import mismatch
from .operation import Operation
from .shard_transfer import eager_messages, transfer_shards

Placer = Callable[[Path, int], Placements]

_GUESS = b"guess"  # starts the header of a guessed message; no encoded value's header starts with it
_Guess = tuple[bytes, tuple[Route, ...]]

_previous: Cache[_Guess] = Cache()


class Side(NamedTuple):
    """A `Layout`, with a function's placements checked as it returns them."""

    grid: Grid
    placements: Placements | Placer

    def place(self, path: Path, ndim: int) -> Placements:
        if not callable(self.placements):
            return self.placements
        return self.placements(path, ndim) if ndim else (Replicate(),) * len(self.grid.shape)

    def __str__(self) -> str:
        placements = "a function says" if callable(self.placements) else shard_metadata.show(self.placements)
        return f"{self.grid.nested()} as {placements}"


class Redistribution(Operation):
    is_differentiable = may_launch = True
    _unreadable: Exception | None = None

    def __init__(self, value: Any, src: Side, dst: Side, grad: Side | None, me: int, *, allow_pickle: bool) -> None:
        self._src, self._dst, self._grad, self._me = src, dst, grad, me
        self._allow_pickle = allow_pickle
        self.fields = (("src", str(src)), ("dst", str(dst)), *([("grad", str(grad))] if grad else []))
        self._has_function = callable(dst.placements) or callable((grad or dst).placements)
        if not callable(dst.placements):
            _refuse_partial(dst.placements)
        # Even outside the source the value is an input: backward must reach the call that produced it.
        nest = Nest(value)
        self.is_source = me in src.grid.ranks
        self.inputs = [each for each in nest.map(_input) if each is not None]
        self._nest = nest if self.is_source else None
        self._metadata, self._skeleton = b"", NOTHING
        if self.is_source:
            self._describe(nest)

    def communicate(self, watchdog: Watchdog) -> None:
        channel = Channel(watchdog)
        first = watchdog.call.group.ranks.index(self._src.grid.ranks[0])
        pieces = [tensors.plain(each) for each in self.inputs]
        # Guessing needs all placements to be known in advance, and no skeleton to occupy the handshake's messages.
        may_guess = not (self._skeleton.header or self._has_function)
        key = (self._me, self._metadata, self.fields)
        previous = _previous.get(key)
        guess = _guessed_messages(channel, previous, pieces) if previous and may_guess else None
        skeleton = self._skeleton.message() if channel.position == first else NO_MESSAGE
        handshake = Handshake(channel, guess or [skeleton] * channel.size, self._metadata)
        self._receive_skeleton(channel, handshake, first, skeleton)
        metadata = dict(zip(channel.call.group.ranks, handshake.metadata, strict=True))
        try:
            found = shard_metadata.read_source_layout(
                self._src.grid, tuple(metadata[rank] for rank in self._src.grid.ranks)
            )
            there, self.back = shard_metadata.routes(found, self._dst.grid, self._targets(channel, found))
        except shard_metadata.MisfitError as misfit:
            where = (
                "" if misfit.leaf is None or self._structure.is_leaf else f" (at {self._structure.place(misfit.leaf)})"
            )
            had = [misfit.had.get(rank, "") for rank in watchdog.call.group.ranks]
            raise mismatch(watchdog.call, f"{misfit.problem}{where}", had) from None
        self._sources = found.sources
        header = _GUESS + found.digest
        if previous != (header, there):
            _previous.put(key, (header, there), found.size + BYTES_PER_RANK * len(there) * channel.size)
        all_guessed_right = set(handshake.headers) == {header}
        self._results = transfer_shards(channel, there, pieces, handshake if all_guessed_right else None)
        self.tracked, self.there = found.tracked, tuple(there[index] for index in found.tracked)
        self.outputs = [self._results[index] for index in found.tracked]

    def result(self) -> Any:
        if self._unreadable:
            raise self._unreadable
        leaves = list(self._structure.leaves)
        for source, result in zip(self._sources, self._results, strict=True):
            leaves[source.leaf] = result
        return (self._nest or self._structure).rebuild(leaves)

    def arguments(self) -> Iterable[torch.Tensor]:
        return [*self.inputs, *self._skeleton.tensors]

    def received(self) -> Iterable[torch.Tensor]:
        return self._results

    def _describe(self, nest: Nest) -> None:
        is_tensor = [isinstance(leaf, torch.Tensor) for leaf in nest.leaves]
        leaves = list(zip(nest.leaves, is_tensor, nest.paths(), strict=True))
        self._metadata = shard_metadata.describe_source(
            nest, [self._src.place(path, leaf.ndim) if wanted else None for leaf, wanted, path in leaves]
        )
        self.leaves, self.leaf_count = [tensors.spec(each) for each in self.inputs[:LEAVES_RECORDED]], len(self.inputs)
        all_know_it = all(is_tensor) and (nest.is_leaf or set(self._dst.grid.ranks) <= set(self._src.grid.ranks))
        if not all_know_it:
            skeleton = nest.rebuild(None if wanted else leaf for leaf, wanted, _ in leaves)
            self._skeleton = encode(skeleton, allow_pickle=self._allow_pickle)

    def _receive_skeleton(self, channel: Channel, handshake: Handshake, first: int, own: Message) -> None:
        """The skeleton is the value with None for its tensors. It is not sent if every rank knows the structure."""
        if not handshake.headers[first] or handshake.headers[first].startswith(_GUESS):
            self._structure = self._nest or Nest(None)
            return
        decoder = Decoder(handshake.headers[first])
        decoder.allocate(handshake.max_bytes_from(first), channel.accelerator)
        sinks = [decoder.payload if member == first else NO_PAYLOAD for member in range(channel.size)]
        handshake.receive_payloads(sinks, first)
        if channel.position == first:
            decoder.payload.copy_from(own.payload)
        try:
            self._structure = Nest(decoder.value(self._allow_pickle, self._skeleton.local_classes))
        except Exception as error:  # raised later, once this rank has done its part for the others
            reraise_if_from_handler(error)
            self._structure, self._unreadable = Nest(None), error

    def _targets(self, channel: Channel, found: shard_metadata.SourceLayout) -> tuple[shard_metadata.Target, ...]:
        if not self._has_function:
            return ((self._dst.place((), 0), (self._grad or self._dst).place((), 0)),) * len(found.sources)
        own = shard_metadata.describe_targets(self._own_targets(found)) if self._me in self._dst.grid.ranks else b""
        metadata = zip(channel.call.group.ranks, Handshake(channel, metadata=own).metadata, strict=True)
        return shard_metadata.agreed_targets(found, {rank: text for rank, text in metadata if text})

    def _own_targets(self, found: shard_metadata.SourceLayout) -> Sequence[shard_metadata.Target] | str:
        if self._unreadable:
            return summarize(self._unreadable)
        paths, targets = self._structure.paths(), []
        try:
            for source in found.sources:
                leaf = (paths[source.leaf], len(source.tiling.box))
                wanted = _refuse_partial(self._dst.place(*leaf))
                targets.append((wanted, self._grad.place(*leaf) if self._grad else wanted))
        except Exception as error:
            reraise_if_from_handler(error)
            return summarize(error)
        return targets


def _guessed_messages(channel: Channel, previous: _Guess, pieces: Sequence[torch.Tensor]) -> list[Message] | None:
    header, routes = previous
    payloads = eager_messages(channel, routes, pieces)
    return [Message(header, Payload([payload], [])) for payload in payloads] if payloads else None


def _input(leaf: Any) -> torch.Tensor | None:
    return tensors.tracked_or_plain(leaf) if isinstance(leaf, torch.Tensor) else None


def _refuse_partial(placements: Placements) -> Placements:
    if Partial() in placements:
        raise ValueError("Partial describes a source or a gradient; a destination takes Shard or Replicate")
    return placements
