"""Moving the pieces of tensors between ranks, along routes that all members have already worked out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from .._collectives import tensors
from .._collectives.arithmetic import reduce_locally
from .._collectives.channel import Channel
from .._collectives.handshake import Handshake
from .._collectives.message import Payload
from .._collectives.plan import buckets_of
from .._collectives.reduce_algorithms import reduce_in_chunks
from .._communicator.operation import CallContext, Operation
from .._transport import buffers, devices
from .._transport.buffers import Parts, Scratch
from .._transport.interface import CPU
from . import boxes
from .schedule import Round, Route, Schedule, Step, schedule

_Arrival = tuple[Step, torch.Tensor]
"""A step that ends on this rank, and the part of a result that it fills."""


class ShardTransfer(Operation):
    """The backward of a redistribution, and its own backward. Pieces take the routes `there`, and gradients `back`."""

    is_differentiable = may_launch = True

    def __init__(self, pieces: Parts, there: tuple[Route, ...], back: tuple[Route, ...]) -> None:
        self.inputs = [tensors.tracked_or_plain(piece) for piece in pieces]
        self.there, self.back = there, back

    def communicate(self, context: CallContext) -> None:
        channel = Channel(context)
        requires_grad = Handshake(channel, metadata=b"1" * any(piece.requires_grad for piece in self.inputs)).metadata
        self._results = transfer_shards(channel, self.there, [tensors.plain(piece) for piece in self.inputs])
        self.outputs = self._results if any(requires_grad) else ()

    def arguments(self) -> Iterable[torch.Tensor]:
        return self.inputs

    def received(self, result: object) -> Iterable[object]:
        return self._results

    def result(self) -> Parts:
        return self._results


def eager_messages(channel: Channel, routes: tuple[Route, ...], pieces: Parts) -> Parts | None:
    """What this rank would send each member, if the whole transfer is one round that fits in a handshake."""
    plan = _schedule_for(channel, routes)
    if plan.sums or plan.broadcasts or [each.on_device for each in plan.rounds] != [False]:
        return None
    views = _outgoing(channel, plan.rounds[0], pieces)
    if max(map(buffers.length, views)) >= channel.eager_bytes:
        return None
    return [_pack(each, Scratch(CPU)) for each in views]


def transfer_shards(
    channel: Channel, routes: tuple[Route, ...], pieces: Parts, sent_with: Handshake | None = None
) -> list[torch.Tensor]:
    """This rank's piece of each target, or an empty tensor. A rank outside the source may pass any `pieces`.

    `sent_with` is a handshake that has already carried every member's `eager_messages`.
    """
    me = channel.call.group.ranks[channel.position]
    results = [_allocate(channel, route, me) for route in routes]
    fill_shards(channel, routes, pieces, results, sent_with)
    return results


def fill_shards(
    channel: Channel, routes: tuple[Route, ...], pieces: Parts, results: Parts, sent_with: Handshake | None = None
) -> None:
    """Like `transfer_shards`, into `results` of any dtype, strides and device. They must not overwrite `pieces`."""
    plan = _schedule_for(channel, routes)
    for step in plan.copies:
        results[step.tensor][step.in_target].copy_(pieces[step.tensor][step.in_source])
    rounds = _Rounds(channel, routes, pieces, results)
    for each in plan.broadcasts:
        rounds.broadcast(each)
    if plan.sums:
        _add_up(channel, [tensors.dense(pieces[index]) for index in plan.sums], [results[index] for index in plan.sums])
    for each in plan.rounds:
        rounds.exchange(each, sent_with)


def _schedule_for(channel: Channel, routes: tuple[Route, ...]) -> Schedule:
    # A round is packed, perhaps packed again by the transport, and unpacked, and the allocator keeps some of that.
    members = channel.call.group.ranks
    return schedule(routes, members, members[channel.position], channel.limits.chunk // 2)


def _allocate(channel: Channel, route: Route, me: int) -> torch.Tensor:
    shape = boxes.shape_of(route.target.held[me]) if me in route.target.held else (0,)
    return buffers.allocate(shape, route.dtype, devices.for_received(route.kind, channel.accelerator))


def _add_up(channel: Channel, sources: Parts, results: Parts) -> None:
    sums = [
        result if _is_usable(result, source.dtype, source.device) else torch.empty_like(source)
        for source, result in zip(sources, results, strict=True)
    ]
    buckets = buckets_of([*map(tensors.spec, sources)], "sum")
    reduce_in_chunks(channel, buckets, sources, sums, "sum", deterministic=False)
    for total, result in zip(sums, results, strict=True):
        if total is not result:
            result.copy_(total)


class _Rounds:
    """Runs the rounds of one transfer. Each peer's messages reuse one buffer in each direction."""

    def __init__(self, channel: Channel, routes: tuple[Route, ...], pieces: Parts, results: Parts) -> None:
        self._channel, self._routes, self._pieces, self._results = channel, routes, pieces, results
        self._members = channel.call.group.ranks
        self._me = self._members[channel.position]
        self._scratch: dict[tuple[bool, int, bool], Scratch] = {}

    def broadcast(self, current: Round) -> None:
        (root,) = current.steps[0].senders
        self._begin(current)
        arrivals = self._arrivals(current)
        slots: Parts = ()
        if self._me == root:
            views = [self._pieces[step.tensor][step.in_source] for step in current.steps]
            message = _pack(views, self._scratch_for(self._me, sends=True))
        else:
            message, slots = self._inbox(arrivals, self._me)
        self._channel.broadcast([message], self._members.index(root), on_device=current.on_device)
        for (_, place), slot in zip(arrivals, slots, strict=True):
            _deliver([slot], place)

    def exchange(self, current: Round, sent_with: Handshake | None) -> None:
        channel, me = self._channel, self._me
        self._begin(current)
        arrivals = self._arrivals(current)
        incoming: defaultdict[int, list[_Arrival]] = defaultdict(list)
        for arrival in arrivals:
            for sender in arrival[0].senders:
                if sender != me:
                    incoming[sender].append(arrival)

        inboxes = {rank: self._inbox(incoming[rank], rank) for rank in self._members}
        if sent_with:
            sent_with.receive_payloads([Payload([inbox], []) for inbox, _ in inboxes.values()])
        else:
            outgoing = zip(self._members, _outgoing(channel, current, self._pieces), strict=True)
            sends = [_pack(views, self._scratch_for(rank, sends=True)) for rank, views in outgoing]
            channel.all_to_all(sends, [inbox for inbox, _ in inboxes.values()])

        slots = {rank: iter(views) for rank, (_, views) in inboxes.items()}
        for step, place in arrivals:
            own = self._pieces[step.tensor][step.in_source] if me in step.senders else place
            _deliver([own if rank == me else next(slots[rank]) for rank in step.senders], place)

    def _begin(self, current: Round) -> None:
        self._on_device = current.on_device
        nbytes = sum(self._routes[step.tensor].dtype.itemsize * _count(step) for step in current.steps)
        self._staging = self._channel.staging_device(on_device=current.on_device, nbytes=nbytes)

    def _arrivals(self, current: Round) -> list[_Arrival]:
        return [(s, self._results[s.tensor][s.in_target]) for s in current.steps if s.receiver == self._me]

    def _inbox(self, expected: Sequence[_Arrival], peer: int) -> tuple[torch.Tensor, Parts]:
        """A byte buffer to receive into, and a view of it for each step. If possible, it is the result's own memory."""
        specs = [(self._routes[step.tensor].dtype, place.shape) for step, place in expected]
        if len(expected) == 1:
            step, place = expected[0]
            if len(step.senders) == 1 and _is_usable(place, specs[0][0], self._staging):
                return buffers.as_bytes(place), [place]
        return _new_buffer(specs, self._scratch_for(peer, sends=False))

    def _scratch_for(self, peer: int, *, sends: bool) -> Scratch:
        unused = Scratch(self._staging, for_accelerator=self._on_device)
        return self._scratch.setdefault((self._on_device, peer, sends), unused)


def _outgoing(channel: Channel, current: Round, pieces: Parts) -> Sequence[Parts]:
    """The views that this rank sends to each member."""
    members = channel.call.group.ranks
    views: dict[int, list[torch.Tensor]] = {rank: [] for rank in members}
    for step in current.steps:
        if step.receiver != members[channel.position]:
            views[step.receiver].append(pieces[step.tensor][step.in_source])
    return list(views.values())


def _count(step: Step) -> int:
    return math.prod(each.stop - each.start for each in step.in_source or step.in_target or ())


def _deliver(addends: Parts, place: torch.Tensor) -> None:
    total = addends[0]
    if len(addends) > 1:
        is_direct = place.dtype is total.dtype and not (place.is_conj() or place.is_neg())
        total = place if is_direct else torch.empty(place.shape, dtype=total.dtype, device=place.device)
        reduce_locally([addend.to(place.device) for addend in addends], "sum", total)
    if total is not place:
        place.copy_(total)


def _pack(views: Parts, scratch: Scratch) -> torch.Tensor:
    if len(views) == 1 and _is_usable(views[0], views[0].dtype, scratch.device):
        return buffers.as_bytes(views[0])
    message, slots = _new_buffer([(each.dtype, each.shape) for each in views], scratch)
    for slot, view in zip(slots, views, strict=True):
        slot.copy_(view)
    return message


def _is_usable(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether its own memory can serve as a buffer of that dtype on that device."""
    return tensor.dtype is dtype and tensor.device == device and tensors.is_dense(tensor)


def _new_buffer(specs: Sequence[tuple[torch.dtype, torch.Size]], scratch: Scratch) -> tuple[torch.Tensor, Parts]:
    if not specs:
        return buffers.buffer_for((), scratch.device), ()
    sizes = [dtype.itemsize * shape.numel() for dtype, shape in specs]
    message = scratch.take(sum(sizes))
    parts = zip(message.split_with_sizes(sizes), specs, strict=True)
    return message, [part.view(dtype).view(shape) for part, (dtype, shape) in parts]
