"""Reducing dense tensors between members: in the opening if they are small, else chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch

from .._base import buffers
from .._base.buffers import Parts, Scratch
from .._lanes.lane import Terms
from .._values.parcel import Body, Parcel
from . import limits, tree
from .arithmetic import divide, fold, result_dtype, working_dtype
from .link import Link
from .opening import NO_PARCEL, Opening, confirm


class Bucket(NamedTuple):
    """Tensors of one dtype and kind of device, which are reduced as one."""

    dtype: torch.dtype
    on_device: bool
    sources: Parts
    results: Parts  # one may be its source


def terms(outline: str, op: str, deterministic: bool) -> Terms:
    return {"value": outline, "op": op, "deterministic": "True"} if deterministic else {"value": outline, "op": op}


def buckets(sources: Parts, results: Parts) -> list[Bucket]:
    """The widest dtypes first, so that none is misaligned in a message."""
    kinds = [(source.dtype, not source.is_cpu) for source in sources]
    distinct = dict.fromkeys(kinds)
    if len(distinct) == 1:
        return [Bucket(*kinds[0], sources, results)]
    return [
        Bucket(*kind, *([*compress(parts, map(kind.__eq__, kinds))] for parts in (sources, results)))
        for kind in sorted(distinct, key=lambda kind: -kind[0].itemsize)
    ]


class Note(NamedTuple):
    """What each member has to tell the others, beside its tensors."""

    text: bytes = b""
    merge: Callable[[Sequence[bytes]], bytes] | None = None  # several into one that says the same, if that can be
    longest: int = 0  # of any merger


_NO_NOTE = Note()


def all_reduce(
    link: Link,
    grouped: Sequence[Bucket],
    op: str,
    *,
    deterministic: bool,
    checks: bool = True,
    note: Note = _NO_NOTE,
    root: int | None = None,
) -> Sequence[bytes]:
    """Fill the results, for certain only on `root` if there is one. Returns the members' notes, perhaps merged."""
    parcel = _parcel(grouped)
    if link.is_large or not rides(parcel.body, link):
        notes = _open_with(link, note) if checks else []
        reduce_in_chunks(link, grouped, op, deterministic=deterministic)
        return notes
    parcels = [parcel] * link.size if root is None else [parcel if n == root else NO_PARCEL for n in range(link.size)]
    opened = Opening(link, parcels, note.text)
    if root is None or root == link.me:
        _fold_bodies(opened, grouped, op)
    else:
        opened.deliver([NO_PARCEL.body] * link.size)
    return opened.notes


def reduce_scatter(link: Link, grouped: Sequence[Sequence[Bucket]], op: str, note: bytes) -> list[bytes]:
    """`grouped` has each member's share of this rank's input; only this member's results count."""
    parcels = [_parcel(share) for share in grouped]
    if all(rides(parcel.body, link) for parcel in parcels):
        opened = Opening(link, parcels, note)
        _fold_bodies(opened, grouped[link.me], op)
        return opened.notes
    notes = Opening(link, note=note).notes
    for shares in zip(*grouped, strict=True):
        own = shares[link.me]
        carrier, dtype = link.carrier(on_device=own.on_device), result_dtype(own.dtype, op)
        count = max(limits.CHUNK // link.size // dtype.itemsize, 1)
        chunks = [buffers.cut(share.sources, count * own.dtype.itemsize) for share in shares]
        places, for_rows = buffers.cut(own.results, count * dtype.itemsize), Scratch(carrier)
        for _ in range(0, max(buffers.length(share.sources) for share in shares), count * own.dtype.itemsize):
            place = next(places, [])
            window = buffers.window(place, carrier)
            slices = [buffers.packed(next(each, []), carrier).view(own.dtype) for each in chunks]
            _fold_slices(link, slices, window.view(dtype), op, for_rows)
            buffers.unpack(window, place)
    return notes


def rides(body: Body, link: Link) -> bool:
    return not body.device and buffers.length(body.host) <= limits.room(link.size)


def reduce_in_chunks(link: Link, grouped: Sequence[Bucket], op: str, *, deterministic: bool) -> None:
    """Every member gets every result."""
    for dtype, on_device, sources, results in grouped:
        carrier, wide = link.carrier(on_device=on_device), result_dtype(dtype, op)
        native_op = "sum" if op == "mean" else op
        parts_of = dtype.to_real() if dtype.is_complex and native_op == "sum" else dtype
        native = not deterministic and dtype is wide and (parts_of, native_op) in link.channel.reducible
        native &= link.is_large or not link.channel.is_slow_to_reduce
        by_tree = link.is_large and not deterministic and buffers.length(sources) <= limits.OPENING
        size = limits.CHUNK if native else limits.CHUNK // 2  # slices stay in the cache
        if native and len(results) == 1 and not on_device:  # which needs no scratch memory
            size *= link.channel.chunks_at_once
        count = max(size // wide.itemsize, 1)
        chunks, places = buffers.cut(sources, count * dtype.itemsize), buffers.cut(results, count * wide.itemsize)
        for_results, for_sources, for_rows = Scratch(carrier), Scratch(carrier), Scratch(carrier)
        for chunk, place in zip(chunks, places, strict=True):
            window = buffers.window(place, carrier, for_results)
            source = window if native or sources is results else buffers.window(chunk, carrier, for_sources)
            buffers.pack(chunk, source)
            if native:
                link.all_reduce(window.view(parts_of), native_op)
                if op == "mean":
                    divide(window.view(wide), link.size)
            elif by_tree:
                _reduce_by_tree(link, source.view(dtype), window.view(wide), op)
            else:
                _reduce_by_slices(link, source.view(dtype), window.view(wide), op, for_rows)
            buffers.unpack(window, place)


def _open_with(link: Link, note: Note) -> Sequence[bytes]:
    if link.is_large and not confirm(link, len(note.text))[0]:
        return []
    if link.is_large and note.merge:
        return [tree.merge_texts(link, note.text, note.longest, note.merge)]
    return Opening(link, note=note.text).notes


def _parcel(grouped: Sequence[Bucket]) -> Parcel:
    """It needs no head, since the members have agreed on the shapes."""
    body = Body([], [])
    for bucket in grouped:
        (body.device if bucket.on_device else body.host).extend(bucket.sources)
    return Parcel(b"", body)


def _fold_bodies(opened: Opening, grouped: Sequence[Bucket], op: str) -> None:
    """Every member has sent the like of this one's sources."""
    sizes = [buffers.length(bucket.sources) for bucket in grouped]
    bodies, offset = opened.bodies(sum(sizes)), 0
    for (dtype, _, _, results), size in zip(grouped, sizes, strict=True):
        if size:
            count, wide = size // dtype.itemsize, result_dtype(dtype, op)
            rows = [torch.frombuffer(body, dtype=dtype, count=count, offset=offset) for body in bodies]
            total = rows[0] if wide is dtype else rows[0].new_empty(count, dtype=wide)
            fold(rows, op, total)
            buffers.fill(results, *buffers.memories([total]))
            offset += size


def _reduce_by_slices(link: Link, source: torch.Tensor, result: torch.Tensor, op: str, scratch: Scratch) -> None:
    """Each member folds one slice and hands it round, which moves no more bytes than a ring does."""
    places = result.tensor_split(link.size)
    _fold_slices(link, source.tensor_split(link.size), places[link.me], op, scratch)
    link.all_gather([buffers.raw(place) for place in places])


def _fold_slices(link: Link, slices: Parts, out: torch.Tensor, op: str, scratch: Scratch) -> None:
    """Send each member its slice, and fold those that arrive. `out` may be this member's own."""
    own = slices[link.me]
    rows = list(scratch.take(link.size * own.nbytes).view(own.dtype).view(link.size, len(own)))
    link.all_to_all([buffers.raw(each) for each in slices], [buffers.raw(row) for row in rows])
    is_overwritten_early = link.me > 1 and own.data_ptr() == out.data_ptr()
    rows[link.me] = rows[link.me].copy_(own) if is_overwritten_early else own
    fold(rows, op, out)


def _reduce_by_tree(link: Link, source: torch.Tensor, result: torch.Tensor, op: str) -> None:
    partial = source.to(working_dtype(result.dtype), copy=True)
    tree.combine(link, partial, lambda rows: fold(rows, "sum" if op == "mean" else op, partial))
    if op == "mean":
        divide(partial, link.size)
    result.copy_(partial)
