"""Moving the pieces of tensors between ranks, along routes that all members have already worked out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from .._communicator.watchdog import Watchdog
from .._layouts import boxes
from .._layouts.schedule import Round, Route, Step, schedule
from .._transport import buffers, devices
from .._transport.buffers import Parts
from .._transport.interface import CPU
from .._values import tensors
from .._values.message import Payload
from . import limits
from .arithmetic import reduce_locally
from .channel import Channel
from .handshake import Handshake
from .operation import Operation
from .plan import buckets_of
from .reduce_algorithms import reduce_in_chunks


class ShardTransfer(Operation):
    """The backward of a redistribution, and its own backward. Pieces take the routes `there`, and gradients `back`."""

    is_differentiable = may_launch = True

    def __init__(self, pieces: Parts, there: tuple[Route, ...], back: tuple[Route, ...]) -> None:
        self.inputs = [tensors.tracked_or_plain(piece) for piece in pieces]
        self.there, self.back = there, back

    def communicate(self, watchdog: Watchdog) -> None:
        channel = Channel(watchdog)
        requires_grad = Handshake(channel, metadata=b"1" * any(piece.requires_grad for piece in self.inputs)).metadata
        self._results = transfer_shards(channel, self.there, [tensors.plain(piece) for piece in self.inputs])
        self.outputs = self._results if any(requires_grad) else ()

    def arguments(self) -> Iterable[torch.Tensor]:
        return self.inputs

    def received(self) -> Iterable[torch.Tensor]:
        return self._results

    def result(self) -> Parts:
        return self._results


def eager_messages(channel: Channel, routes: tuple[Route, ...], pieces: Parts) -> Parts | None:
    """What this rank would send each member, if the whole transfer is one round that fits in a handshake."""
    members = channel.call.group.ranks
    plan = schedule(routes, members, members[channel.position], limits.CHUNK)
    if plan.sums or plan.broadcasts or [each.on_device for each in plan.rounds] != [False]:
        return None
    views = _outgoing(channel, plan.rounds[0], pieces)
    return [_pack(each, CPU) for each in views] if max(map(buffers.length, views)) < channel.eager_bytes else None


def transfer_shards(
    channel: Channel, routes: tuple[Route, ...], pieces: Parts, sent_with: Handshake | None = None
) -> list[torch.Tensor]:
    """This rank's piece of each target, or an empty tensor. A rank outside the source may pass any `pieces`.

    `sent_with` is a handshake that has already carried every member's `eager_messages`.
    """
    members = channel.call.group.ranks
    me = members[channel.position]
    plan = schedule(routes, members, me, limits.CHUNK)
    results = [_allocate(channel, route, me) for route in routes]
    for step in plan.copies:
        results[step.tensor][step.in_target].copy_(pieces[step.tensor][step.in_source])
    for on_device, steps in plan.broadcasts:
        (root,) = steps[0].senders
        parts = [pieces[s.tensor][s.in_source] if me == root else results[s.tensor][s.in_target] for s in steps]
        channel.broadcast([*map(tensors.dense, parts)], members.index(root), on_device=on_device)
    if plan.sums:
        sources, sums = ([tensors.dense(each[tensor]) for tensor in plan.sums] for each in (pieces, results))
        buckets = buckets_of([*map(tensors.spec, sources)], "sum")
        reduce_in_chunks(channel, buckets, sources, sums, "sum", deterministic=False)
    for each in plan.rounds:
        _run_round(channel, each, pieces, results, sent_with)
    return results


def _allocate(channel: Channel, route: Route, me: int) -> torch.Tensor:
    shape = boxes.shape_of(route.target.held[me]) if me in route.target.held else (0,)
    return buffers.allocate(shape, route.dtype, devices.for_received(route.kind, channel.accelerator))


def _outgoing(channel: Channel, current: Round, pieces: Parts) -> Sequence[Parts]:
    """The views that this rank sends to each member."""
    members = channel.call.group.ranks
    views: dict[int, list[torch.Tensor]] = {rank: [] for rank in members}
    for step in current.steps:
        if step.receiver != members[channel.position]:
            views[step.receiver].append(pieces[step.tensor][step.in_source])
    return list(views.values())


def _run_round(channel: Channel, current: Round, pieces: Parts, results: Parts, sent_with: Handshake | None) -> None:
    members, staging = channel.call.group.ranks, channel.staging_device(on_device=current.on_device)
    me = members[channel.position]
    arrivals = [(step, results[step.tensor][step.in_target]) for step in current.steps if step.receiver == me]
    incoming: dict[int, list[tuple[Step, torch.Tensor]]] = {rank: [] for rank in members}
    for step, place in arrivals:
        for sender in step.senders:
            incoming[sender].append((step, place))
    incoming[me] = []

    inboxes = {rank: _inbox(incoming[rank], staging) for rank in members}
    if sent_with:
        sent_with.receive_payloads([Payload([inbox], []) for inbox, _ in inboxes.values()])
    else:
        sends = [_pack(views, staging) for views in _outgoing(channel, current, pieces)]
        channel.all_to_all(sends, [inbox for inbox, _ in inboxes.values()])

    slots = {rank: iter(views) for rank, (_, views) in inboxes.items()}
    for step, place in arrivals:
        addends = [pieces[step.tensor][step.in_source] if rank == me else next(slots[rank]) for rank in step.senders]
        if len(addends) > 1:
            reduce_locally([addend.to(place.device) for addend in addends], "sum", place)
        elif addends[0] is not place:
            place.copy_(addends[0])


def _pack(views: Parts, staging: torch.device) -> torch.Tensor:
    if _is_one_block(views, staging):
        return buffers.as_bytes(views[0])
    message, slots = _new_buffer(views, staging)
    for slot, view in zip(slots, views, strict=True):
        slot.copy_(view)
    return message


def _inbox(expected: Sequence[tuple[Step, torch.Tensor]], staging: torch.device) -> tuple[torch.Tensor, Parts]:
    """A byte buffer to receive into, and a view of it for each step. If possible, it is the result's own memory."""
    places = [place for _, place in expected]
    if _is_one_block(places, staging) and len(expected[0][0].senders) == 1:
        return buffers.as_bytes(places[0]), places
    return _new_buffer(places, staging)


def _is_one_block(views: Parts, staging: torch.device) -> bool:
    return len(views) == 1 and tensors.is_dense(views[0]) and views[0].device == staging


def _new_buffer(like: Parts, staging: torch.device) -> tuple[torch.Tensor, Parts]:
    if not like:
        return buffers.buffer_for((), staging), ()
    sizes = [each.nbytes for each in like]
    message = buffers.allocate_for(like, staging)
    parts = zip(message.split_with_sizes(sizes), like, strict=True)
    return message, [part.view(each.dtype).view(each.shape) for part, each in parts]
