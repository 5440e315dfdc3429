"""The fewest elements that must move to turn one tiling into another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .._cache import cached
from .._values.placements import Replicate, Shard
from . import boxes
from .boxes import Box
from .tiling import BYTES_PER_RANK, Tiling


class BoxTransfer(NamedTuple):
    """The receiver gets the sum of what the senders hold of the box. The receiver may be one of the senders."""

    box: Box
    senders: tuple[int, ...]
    receiver: int


def _size_of(source: Tiling, target: Tiling) -> int:
    """An upper estimate of the bytes that two tilings and the transfers between them hold."""
    return BYTES_PER_RANK * (len(source.held) + len(target.held)) + 200 * len(source.held) * len(target.held)


@cached(_size_of)
def transfers(source: Tiling, target: Tiling) -> Sequence[BoxTransfer]:
    """Each element of each target piece is in exactly one transfer. The target's placements are ignored."""
    sent: Counter[int] = Counter()
    found = []
    for receiver, box in target.held.items():
        for transfer in _cover(source, BoxTransfer(box, (), receiver), sent):
            found.append(transfer)
            sent.update({sender: boxes.volume(transfer.box) for sender in transfer.senders if sender != receiver})
    return found


def _cover(tiling: Tiling, wanted: BoxTransfer, sent: Counter[int]) -> list[BoxTransfer]:
    """The part of `wanted` that lies in the tiling, with the tiling's senders added."""
    box = boxes.overlap(wanted.box, tiling.box)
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
