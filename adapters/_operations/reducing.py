"""Reducing flat tensors between members: in the opening if they are small, else chunk by chunk."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._base import buffers
from .._lanes.lane import Terms
from .._values.parcel import Body, Parcel
from .._values.tensors import raw
from . import limits
from .arithmetic import divide, fold
from .link import Link, Parts
from .opening import NO_PARCEL, Opening


def terms(outline: str, op: str, deterministic: bool) -> Terms:
    return {"value": outline, "op": op} | ({"deterministic": "True"} if deterministic else {})


def all_reduce(
    link: Link,
    sources: Parts,
    results: Parts,
    op: str,
    *,
    deterministic: bool,
    opens: bool = True,
    note: bytes = b"",
    root: int | None = None,
) -> list[bytes]:
    """Fill `results`, for certain only on `root` if there is one. Returns every member's note, if it `opens`."""
    if not is_small(sources, link.size):
        notes = Opening(link, note=note).notes if opens else []
        reduce_in_chunks(link, sources, results, op, deterministic=deterministic)
        return notes
    parcel = parcel_of(sources)
    opening = Opening(link, [parcel if root in (None, each) else NO_PARCEL for each in range(link.size)], note)
    if root in (None, link.me):
        fold_parcels(link, opening, sources, results, op)
    else:
        opening.deliver([NO_PARCEL.body] * link.size)
    return opening.notes


def _buckets(tensors: Parts) -> list[list[int]]:
    """The indices of the non-empty tensors, grouped by dtype and kind of device."""
    found: dict[tuple[torch.dtype, bool], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            found.setdefault((tensor.dtype, tensor.is_cpu), []).append(index)
    return list(found.values())


def is_small(tensors: Parts, size: int) -> bool:
    return all(tensor.is_cpu for tensor in tensors) and sum([tensor.nbytes for tensor in tensors]) <= limits.room(size)


def parcel_of(tensors: Parts) -> Parcel:
    """For `fold_parcels`. It needs no head, since the members have agreed on the shapes."""
    return Parcel(b"", Body.of(raw(tensors[index]) for bucket in _buckets(tensors) for index in bucket))


def fold_parcels(link: Link, opening: Opening, own: Parts, results: Parts, op: str) -> None:
    """Receive from every member the like of `own`, and reduce them here."""
    grouped = _buckets(own)
    stacks = [own[bucket[0]].new_empty(link.size, sum([own[index].numel() for index in bucket])) for bucket in grouped]
    rows = [raw(stack).unbind() for stack in stacks]
    for bucket, stack in zip(grouped, stacks, strict=True):
        buffers.pack([own[index] for index in bucket], stack[link.me])
    sinks = [Body.of(each[member] for each in rows) for member in range(link.size)]
    opening.deliver(sinks)
    for bucket, stack in zip(grouped, stacks, strict=True):
        places = [results[index] for index in bucket]
        window = buffers.window(places, stack.device)
        fold(stack.unbind(), op, window)
        buffers.unpack(window, places)


def reduce_in_chunks(link: Link, sources: Parts, results: Parts, op: str, *, deterministic: bool) -> None:
    """Every member gets every result. A result may be its source."""
    for bucket in _buckets(sources):
        inputs, outputs = [sources[index] for index in bucket], [results[index] for index in bucket]
        carrier = link.carrier(on_device=not inputs[0].is_cpu)
        dtype, native_op = inputs[0].dtype, "sum" if op == "mean" else op
        parts_of = dtype.to_real() if dtype.is_complex and native_op == "sum" else dtype
        native = not deterministic and dtype is outputs[0].dtype and (parts_of, native_op) in link.channel.reducible
        count = max(limits.CHUNK // outputs[0].itemsize, 1)
        for chunk, place in zip(buffers.cut(inputs, count), buffers.cut(outputs, count), strict=True):
            window = buffers.window(place, carrier)
            if native:
                buffers.pack(chunk, window)
                link.all_reduce(window.view(parts_of), native_op)
                if op == "mean":
                    divide(window, link.size)
            else:
                _reduce_by_hand(link, buffers.packed(chunk, carrier), window, op)
            buffers.unpack(window, place)


def _reduce_by_hand(link: Link, source: torch.Tensor, result: torch.Tensor, op: str) -> None:
    """Each member folds one slice and hands it round, which moves no more bytes than a ring does."""
    slices, places = source.tensor_split(link.size), result.tensor_split(link.size)
    stack = source.new_empty(link.size, len(slices[link.me]))
    stack[link.me] = slices[link.me]
    link.all_to_all(_as_bytes(slices), _as_bytes(stack.unbind()))
    fold(stack.unbind(), op, places[link.me])
    link.all_to_all(_as_bytes([places[link.me]]) * link.size, _as_bytes(places))


def _as_bytes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [raw(tensor) for tensor in tensors]
