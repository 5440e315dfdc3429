"""Moving the pieces of tensors between ranks, along routes that all members have already worked out."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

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
from .pieces import view_of
from .schedule import Round, Route, Step, schedule
from .tiling import shape_of

_Arrival = tuple[Step, torch.Tensor]
"""A step that ends on this rank, and the part of a result that it fills."""


class ShardTransfer(Operation):
    """The backward of a redistribution, and its own backward. Pieces take the routes `there`, and gradients `back`."""

    is_differentiable = may_launch = True

    def __init__(self, pieces: Parts, there: tuple[Route, ...], back: tuple[Route, ...]) -> None:
        self.grad_inputs = [tensors.tracked_or_plain(piece) for piece in pieces]
        self.there = there
        self.back = back

    def communicate(self, context: CallContext) -> None:
        channel = Channel(context)
        handshake = Handshake(
            channel, metadata=b"grad" if any(piece.requires_grad for piece in self.grad_inputs) else b""
        )
        self._results = Transfer(channel, self.there, [*map(tensors.plain, self.grad_inputs)]).into_new()
        self.grad_outputs = self._results if any(handshake.metadata) else ()

    def arguments(self) -> Iterable[torch.Tensor]:
        return self.grad_inputs

    def received(self, result: object) -> Iterable[object]:
        return self._results

    def result(self) -> Parts:
        return self._results


class Transfer:
    """Runs a schedule. `pieces` has this rank's tensor for each route, or any tensor where it is outside the source."""

    def __init__(self, channel: Channel, routes: tuple[Route, ...], pieces: Parts) -> None:
        self._channel = channel
        self._routes = routes
        self._pieces = pieces
        self._members = channel.call.group.ranks
        self._me = self._members[channel.position]
        # A round is packed, perhaps packed again by the transport, and unpacked, and the allocator keeps some of that.
        self._schedule = schedule(routes, self._members, self._me, channel.limits.chunk // 2)
        self._scratch: dict[tuple[bool, int, bool], Scratch] = {}  # each peer's messages reuse one in each direction

    def eager_messages(self) -> Parts | None:
        """What this rank would send each member, if the whole transfer is one round that fits in a handshake."""
        rounds = self._schedule.rounds
        if self._schedule.sums or self._schedule.broadcasts or len(rounds) != 1 or rounds[0].on_device:
            return None
        views = self._outgoing(rounds[0]).values()
        if max(map(buffers.length, views)) >= self._channel.eager_bytes:
            return None
        return [_pack(each, Scratch(CPU)) for each in views]

    def into_new(self, sent_with: Handshake | None = None) -> Parts:
        """This rank's piece of each target, or an empty tensor. `sent_with` has carried everyone's `eager_messages`."""
        results = []
        for kind, dtype, _, target in self._routes:
            shape = shape_of(target.held[self._me]) if self._me in target.held else (0,)
            results.append(buffers.allocate(shape, dtype, devices.for_received(kind, self._channel.accelerator)))
        self._run(results, sent_with)
        return results

    def into(self, out: Parts) -> None:
        """`out` may have any dtype, strides and device. Pieces that it would overwrite are copied first."""
        overwritten = {_memory(target) for index, target in enumerate(out) if self._changes(index, target)}
        self._pieces = [
            piece.clone() if self._me in route.source.held and _memory(piece) in overwritten else piece
            for route, piece in zip(self._routes, self._pieces, strict=True)
        ]
        # Inference tensors can be written only in inference mode, which a worker thread does not inherit.
        with torch.inference_mode() if any(map(torch.Tensor.is_inference, out)) else nullcontext():
            self._run(out, None)

    def _changes(self, index: int, target: torch.Tensor) -> bool:
        """A target does not change if it is the piece itself, and gets the elements that it already has."""
        route = self._routes[index]
        if self._me not in route.target.held or not target.numel():
            return False
        moves = index in self._schedule.received or route.source.held.get(self._me) != route.target.held[self._me]
        return moves or view_of(self._pieces[index]) != view_of(target)

    def _run(self, results: Parts, sent_with: Handshake | None) -> None:
        for step in self._schedule.copies:
            results[step.tensor][step.in_target].copy_(self._sent_in(step))
        for each in self._schedule.broadcasts:
            self._broadcast(each, self._begin(each, results))
        if sums := self._schedule.sums:
            self._all_reduce([tensors.dense(self._pieces[index]) for index in sums], [results[index] for index in sums])
        for each in self._schedule.rounds:
            self._exchange(each, self._begin(each, results), sent_with)

    def _begin(self, current: Round, results: Parts) -> list[_Arrival]:
        """Chooses the device of the round's buffers, and returns what arrives in it."""
        self._on_device = current.on_device
        nbytes = sum(self._routes[step.tensor].dtype.itemsize * _count(step) for step in current.steps)
        self._staging = self._channel.staging_device(on_device=current.on_device, nbytes=nbytes)
        return [(step, results[step.tensor][step.in_target]) for step in current.steps if step.receiver == self._me]

    def _broadcast(self, current: Round, arrivals: Sequence[_Arrival]) -> None:
        (root,) = current.steps[0].senders
        slots: Parts = ()
        if self._me == root:
            message = _pack([*map(self._sent_in, current.steps)], self._scratch_for(self._me, sends=True))
        else:
            message, slots = self._inbox(arrivals, self._me)
        self._channel.broadcast([message], self._members.index(root), on_device=current.on_device)
        for (_, place), slot in zip(arrivals, slots, strict=True):
            _deliver([slot], place)

    def _all_reduce(self, sources: Parts, results: Parts) -> None:
        sums = [
            result if _is_usable(result, source.dtype, source.device) else torch.empty_like(source)
            for source, result in zip(sources, results, strict=True)
        ]
        buckets = buckets_of([*map(tensors.spec, sources)], "sum")
        reduce_in_chunks(self._channel, buckets, sources, sums, "sum", deterministic=False)
        for total, result in zip(sums, results, strict=True):
            _deliver([total], result)

    def _exchange(self, current: Round, arrivals: Sequence[_Arrival], sent_with: Handshake | None) -> None:
        incoming: dict[int, list[_Arrival]] = {rank: [] for rank in self._members}
        for step, place in arrivals:
            for sender in step.senders:
                if sender != self._me:
                    incoming[sender].append((step, place))
        inboxes = {rank: self._inbox(expected, rank) for rank, expected in incoming.items()}
        if sent_with:
            sent_with.receive_payloads([Payload([inbox], []) for inbox, _ in inboxes.values()])
        else:
            outgoing = self._outgoing(current)
            sends = [_pack(views, self._scratch_for(rank, sends=True)) for rank, views in outgoing.items()]
            self._channel.all_to_all(sends, [inbox for inbox, _ in inboxes.values()])
        slots = {rank: iter(views) for rank, (_, views) in inboxes.items()}
        for step, place in arrivals:
            _deliver([self._sent_in(step) if rank == self._me else next(slots[rank]) for rank in step.senders], place)

    def _sent_in(self, step: Step) -> torch.Tensor:
        return self._pieces[step.tensor][step.in_source]

    def _outgoing(self, current: Round) -> dict[int, list[torch.Tensor]]:
        """The views that this rank sends to each member."""
        views: dict[int, list[torch.Tensor]] = {rank: [] for rank in self._members}
        for step in current.steps:
            if step.receiver != self._me:
                views[step.receiver].append(self._sent_in(step))
        return views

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


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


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
