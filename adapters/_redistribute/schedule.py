"""The fewest elements that must move between two tilings, and one rank's share of that, in rounds of bounded size."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .._cache import Cache
from .._values.placements import Replicate, Shard
from .tiling import Box, Tiling, overlap, size_of, slices, split, volume


class Route(NamedTuple):
    """The move of one tensor."""

    kind: str  # of device
    dtype: torch.dtype
    source: Tiling
    target: Tiling


class BoxTransfer(NamedTuple):
    """The receiver gets the sum of what the senders hold of the box. The receiver may be one of the senders."""

    box: Box
    senders: tuple[int, ...]
    receiver: int


class Step(NamedTuple):
    """A transfer as one rank sees it. An index is None where the rank is not at that end."""

    tensor: int
    senders: tuple[int, ...]
    receiver: int
    in_source: tuple[slice, ...] | None
    in_target: tuple[slice, ...] | None


class Round(NamedTuple):
    on_device: bool
    steps: list[Step]  # the widest dtypes first, so that none is misaligned in a message


@dataclass
class Schedule:
    """Every rank has the same broadcasts, sums and number of rounds."""

    copies: list[Step] = field(default_factory=list)  # within this rank
    broadcasts: list[Round] = field(default_factory=list)  # each from one sender
    sums: list[int] = field(default_factory=list)  # the tensors whose move is an all-reduce
    rounds: list[Round] = field(default_factory=list)
    received: set[int] = field(default_factory=set)  # the tensors of which this rank gets elements from another


_Queue = list[tuple[int, BoxTransfer]]  # each with the index of its tensor

_BYTES_PER_STEP = 600

_known: Cache[Schedule] = Cache()


def schedule(routes: tuple[Route, ...], members: tuple[int, ...], me: int, chunk: int) -> Schedule:
    """In one round no rank sends, or receives, more than `chunk` bytes."""
    if found := _known.get(key := (routes, members, me, chunk)):
        return found
    found = _schedule(*key)
    steps = len(routes) + len(found.copies) + sum(1 + len(each.steps) for each in (*found.broadcasts, *found.rounds))
    tilings = (each for route in routes for each in (route.source, route.target))
    return _known.put(key, found, _BYTES_PER_STEP * steps + size_of(tilings))


def transfers(source: Tiling, target: Tiling) -> Sequence[BoxTransfer]:
    """Each element of each target piece is in exactly one transfer. The target's placements are ignored."""
    sent: Counter[int] = Counter()
    found = []
    for receiver, box in target.held.items():
        for transfer in _cover(source, BoxTransfer(box, (), receiver), sent):
            found.append(transfer)
            sent.update({sender: volume(transfer.box) for sender in transfer.senders if sender != receiver})
    return found


def _cover(tiling: Tiling, wanted: BoxTransfer, sent: Counter[int]) -> list[BoxTransfer]:
    """The part of `wanted` that lies in the tiling, with the tiling's senders added."""
    box = overlap(wanted.box, tiling.box)
    if box is None:
        return []
    if tiling.placement is None:
        return [BoxTransfer(box, (*wanted.senders, *tiling.held), wanted.receiver)]
    if isinstance(tiling.placement, Shard):
        return [each for part in tiling.parts for each in _cover(part, wanted, sent)]
    if isinstance(tiling.placement, Replicate):
        own = [part for part in tiling.parts if wanted.receiver in part.held]
        return _cover(min(own or tiling.parts, key=lambda part: sum(sent[rank] for rank in part.held)), wanted, sent)
    sums = [wanted]
    for addend in tiling.parts:
        sums = [each for partial in sums for each in _cover(addend, partial, sent)]
    return sums


def _schedule(routes: tuple[Route, ...], members: tuple[int, ...], me: int, chunk: int) -> Schedule:
    result = Schedule()
    transfers_between = functools.cache(transfers)  # tensors of one shape share their tilings
    direct: dict[bool, _Queue] = {False: [], True: []}
    common: defaultdict[tuple[int, bool], _Queue] = defaultdict(list)
    for tensor, route in sorted(enumerate(routes), key=lambda pair: -pair[1].dtype.itemsize):
        planned = transfers_between(route.source, route.target)
        on_device = route.kind != "cpu"
        remote = [each for each in planned if each.senders != (each.receiver,)]
        result.copies += [_step(tensor, route, t, me) for t in planned if t.senders == (t.receiver,) == (me,)]
        if any(each.receiver == me for each in remote):
            result.received.add(tensor)
        # With only two members, a collective has no advantage over a direct transfer.
        senders = _common_senders(route, remote) if len(members) > 2 else ()
        if len(senders) == 1 and len(remote) == len(members) - 1:
            stands_for_all = next(rank for rank in (me, *members) if rank not in senders)
            common[senders[0], on_device].append((tensor, remote[0]._replace(receiver=stands_for_all)))
        elif len(senders) == len(remote) == len(members):
            result.sums.append(tensor)
        else:
            direct[on_device] += [(tensor, each) for each in remote]
    for (_, on_device), pending in common.items():
        result.broadcasts += [Round(on_device, steps) for steps in _rounds(routes, pending, me, chunk)]
    for on_device, pending in direct.items():
        result.rounds += [Round(on_device, steps) for steps in _rounds(routes, pending, me, chunk)]
    return result


def _common_senders(route: Route, remote: Sequence[BoxTransfer]) -> tuple[int, ...]:
    """The senders, if every transfer is of the whole tensor and has the same senders. Otherwise empty."""
    alike = remote and all((each.box, each.senders) == (route.source.box, remote[0].senders) for each in remote)
    return remote[0].senders if alike else ()


def _rounds(routes: Sequence[Route], pending: _Queue, me: int, chunk: int) -> list[list[Step]]:
    """The transfers with the same two ends form a queue, and every queue advances in every round."""
    queues: defaultdict[tuple[int, tuple[int, ...]], _Queue] = defaultdict(list)
    for tensor, transfer in pending:
        queues[transfer.receiver, transfer.senders].append((tensor, transfer))
    links = [(sender, receiver) for receiver, senders in queues for sender in senders if sender != receiver]
    fan = max((max(Counter(ends).values()) for ends in zip(*links, strict=True)), default=1)
    rounds: defaultdict[int, list[Step]] = defaultdict(list)
    for (receiver, senders), queue in queues.items():
        for number, tensor, transfer in _portions(routes, queue, chunk // fan):
            steps = rounds[number]
            if me == receiver or me in senders:
                steps.append(_step(tensor, routes[tensor], transfer, me))
    return [sorted(steps, key=lambda step: -routes[step.tensor].dtype.itemsize) for steps in rounds.values()]


def _portions(routes: Sequence[Route], queue: _Queue, most: int) -> Iterator[tuple[int, int, BoxTransfer]]:
    """The queue's transfers, cut down to `most` bytes a round, each with its round and tensor."""
    number = filled = 0
    for tensor, transfer in queue:
        itemsize = routes[tensor].dtype.itemsize
        for box in split(transfer.box, max(most // itemsize, 1)):
            size = volume(box) * itemsize
            if filled and filled + size > most:
                number += 1
                filled = 0
            filled += size
            yield number, tensor, transfer._replace(box=box)


def _step(tensor: int, route: Route, transfer: BoxTransfer, me: int) -> Step:
    box, senders, receiver = transfer
    in_source = slices(box, route.source.held[me]) if me in senders else None
    in_target = slices(box, route.target.held[me]) if me == receiver else None
    return Step(tensor, senders, receiver, in_source, in_target)
