"""Moving tensors along routes that all members know."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._base import buffers, devices
from .._base.backend import CPU
from .._base.buffers import Parts
from .._lanes.watch import Watch
from .._layouts import boxes
from .._layouts.schedule import Round, Route, Step, schedule
from .._values import tensors
from .._values.parcel import Body
from . import limits, reducing
from .arithmetic import fold
from .link import Link
from .opening import Opening
from .operation import Operation


class Relocation(Operation):
    """The backward of a redistribution, and of itself: the same tensors go `there`, and their gradients `back`."""

    is_differentiable = True

    def __init__(self, pieces: Parts, there: tuple[Route, ...], back: tuple[Route, ...]) -> None:
        self.inputs = [tensors.tracked_or_plain(piece) for piece in pieces]
        self.there, self.back = there, back

    def communicate(self, watch: Watch) -> None:
        link = Link(watch)
        notes = Opening(link, note=b"1" * any(piece.requires_grad for piece in self.inputs)).notes
        self._results = relocate(link, self.there, [tensors.plain(piece) for piece in self.inputs])
        self.outputs = self._results if any(notes) else ()

    def result(self) -> Parts:
        return self._results


def messages_in_advance(link: Link, routes: tuple[Route, ...], pieces: Parts) -> Parts | None:
    """What this rank would send each member, if that is all there is to the move and may ride with an opening."""
    members = link.watch.call.ranks
    plan = schedule(routes, members, members[link.me], limits.CHUNK)
    if plan.sums or plan.broadcasts or [each.on_device for each in plan.rounds] != [False]:
        return None
    views = _outgoing(link, plan.rounds[0], pieces)
    return [_pack(each, CPU) for each in views] if max(map(buffers.length, views)) < limits.room(link.size) else None


def relocate(
    link: Link, routes: tuple[Route, ...], pieces: Parts, sent_with: Opening | None = None
) -> list[torch.Tensor]:
    """This rank's piece of each target, or an empty tensor. It reads only `pieces` that a source expects of it.

    `sent_with` is an opening that has carried everyone's `messages_in_advance`.
    """
    members = link.watch.call.ranks
    me = members[link.me]
    plan = schedule(routes, members, me, limits.CHUNK)
    results = [_allocate(link, route, me) for route in routes]
    for step in plan.copies:
        results[step.tensor][step.in_target].copy_(pieces[step.tensor][step.in_source])
    for on_device, steps in plan.broadcasts:
        (root,) = steps[0].senders
        parts = [pieces[s.tensor][s.in_source] if me == root else results[s.tensor][s.in_target] for s in steps]
        link.stream_broadcast([*map(tensors.dense, parts)], members.index(root), on_device=on_device)
    if plan.sums:
        sources, sums = ([tensors.dense(each[tensor]) for tensor in plan.sums] for each in (pieces, results))
        reducing.reduce_in_chunks(link, reducing.buckets(sources, sums), "sum", deterministic=False)
    for each in plan.rounds:
        _run_round(link, each, pieces, results, sent_with)
    return results


def _allocate(link: Link, route: Route, me: int) -> torch.Tensor:
    shape = boxes.shape_of(route.target.held[me]) if me in route.target.held else (0,)
    return buffers.blank(shape, route.dtype, devices.home(route.kind, link.accelerator))


def _outgoing(link: Link, this: Round, pieces: Parts) -> Sequence[Parts]:
    """For each member."""
    members = link.watch.call.ranks
    views: dict[int, list[torch.Tensor]] = {rank: [] for rank in members}
    for step in this.steps:
        if step.receiver != members[link.me]:
            views[step.receiver].append(pieces[step.tensor][step.in_source])
    return list(views.values())


def _run_round(link: Link, this: Round, pieces: Parts, results: Parts, sent_with: Opening | None) -> None:
    members, carrier = link.watch.call.ranks, link.carrier(on_device=this.on_device)
    me = members[link.me]
    arrivals = [(step, results[step.tensor][step.in_target]) for step in this.steps if step.receiver == me]
    incoming: dict[int, list[tuple[Step, torch.Tensor]]] = {rank: [] for rank in members}
    for step, place in arrivals:
        for sender in step.senders:
            incoming[sender].append((step, place))
    incoming[me] = []

    inboxes = {rank: _inbox(incoming[rank], carrier) for rank in members}
    if sent_with:
        sent_with.deliver([Body([inbox], []) for inbox, _ in inboxes.values()])
    else:
        sends = [_pack(views, carrier) for views in _outgoing(link, this, pieces)]
        link.all_to_all(sends, [inbox for inbox, _ in inboxes.values()])

    slots = {rank: iter(views) for rank, (_, views) in inboxes.items()}
    for step, place in arrivals:
        addends = [pieces[step.tensor][step.in_source] if rank == me else next(slots[rank]) for rank in step.senders]
        if len(addends) > 1:
            fold([addend.to(place.device) for addend in addends], "sum", place)
        elif addends[0] is not place:
            place.copy_(addends[0])


def _pack(views: Parts, carrier: torch.device) -> torch.Tensor:
    if _is_one_block(views, carrier):
        return buffers.raw(views[0])
    message, slots = _blank(views, carrier)
    for slot, view in zip(slots, views, strict=True):
        slot.copy_(view)
    return message


def _inbox(expected: Sequence[tuple[Step, torch.Tensor]], carrier: torch.device) -> tuple[torch.Tensor, Parts]:
    """Bytes to receive into, and a view of them for each step: its very place, where that can be."""
    places = [place for _, place in expected]
    if _is_one_block(places, carrier) and len(expected[0][0].senders) == 1:
        return buffers.raw(places[0]), places
    return _blank(places, carrier)


def _is_one_block(views: Parts, carrier: torch.device) -> bool:
    return len(views) == 1 and tensors.is_dense(views[0]) and views[0].device == carrier


def _blank(like: Parts, carrier: torch.device) -> tuple[torch.Tensor, Parts]:
    if not like:
        return buffers.window((), carrier), ()
    sizes = [each.nbytes for each in like]
    message = buffers.blank([sum(sizes)], torch.uint8, carrier)
    parts = zip(message.split_with_sizes(sizes), like, strict=True)
    return message, [part.view(each.dtype).view(each.shape) for part, each in parts]
