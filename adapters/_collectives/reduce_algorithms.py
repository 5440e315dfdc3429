"""The algorithms that reduce contiguous tensors between members.

`sources` and `results` are lists of tensors, which the buckets index. A result may be its own source.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from .._transport import buffers
from .._transport.buffers import Parts, Scratch
from .._transport.interface import CPU, EMPTY
from .arithmetic import divide, reduce_locally, working_dtype
from .channel import Channel
from .plan import Bucket


def reduce_payloads(
    channel: Channel, payloads: Sequence[memoryview], buckets: Sequence[Bucket], results: Parts, op: str
) -> None:
    """Every member has sent this rank the same buckets, one after another. Reduce them locally."""
    start = 0
    for dtype, result_dtype, _, indices, size in buckets:
        outputs = results if len(buckets) == 1 else [results[index] for index in indices]
        if 0 < size * channel.size <= buffers.ROW_CAPACITY and result_dtype is dtype:
            memories, rows = channel.row_buffer[dtype, size, channel.size]
            for member, payload in enumerate(payloads):
                memories[member][:] = payload[start : start + size]
            reduce_locally(rows, op, rows[0])
            buffers.fill(outputs, memories[0])
        elif size:
            rows = [torch.frombuffer(payload[start : start + size], dtype=dtype) for payload in payloads]
            total = outputs[0] if len(outputs) == 1 else buffers.buffer_for(outputs, CPU)
            reduce_locally(rows, op, torch.frombuffer(buffers.memory_of(total), dtype=result_dtype))
            buffers.unpack(total, outputs)
        start += size


def reduce_in_chunks(
    channel: Channel, buckets: Sequence[Bucket], sources: Parts, results: Parts, op: str, *, deterministic: bool
) -> None:
    """An all-reduce of any size: by the backend where that is right and fastest, and otherwise by ourselves."""
    for bucket in buckets:
        dtype, result_dtype, on_device, indices, nbytes = bucket
        staging = channel.staging_device(on_device=on_device, nbytes=nbytes)
        reducer = _SliceReducer(channel, bucket, op, staging, deterministic=deterministic)
        algorithm, size = _choose_algorithm(channel, bucket, reducer, staging, deterministic=deterministic)
        count = max(size // result_dtype.itemsize, 1)
        if len(indices) == 1 and not on_device and 0 < nbytes <= count * dtype.itemsize:  # the usual case
            result = buffers.flat(results[indices[0]].data)
            algorithm(
                channel, result if sources is results else buffers.flat(sources[indices[0]].data), result, reducer
            )
            continue
        source_chunks = buffers.chunks([sources[index] for index in indices], count * dtype.itemsize)
        result_chunks = buffers.chunks([results[index] for index in indices], count * result_dtype.itemsize)
        for_results, for_sources = Scratch(staging), Scratch(staging)
        for source_chunk, result_chunk in zip(source_chunks, result_chunks, strict=True):
            result = buffers.buffer_for(result_chunk, staging, for_results)
            in_place = algorithm is _reduce_by_backend or sources is results
            source = result if in_place else buffers.buffer_for(source_chunk, staging, for_sources)
            buffers.pack(source_chunk, source)
            algorithm(channel, source.view(dtype), result.view(result_dtype), reducer)
            buffers.unpack(result, result_chunk)


def reduce_scatter_in_chunks(
    channel: Channel, bucket: Bucket, shares: Sequence[Parts], results: Parts, op: str, *, deterministic: bool
) -> None:
    """`shares[i]` is the part of each source that member i reduces. All are of the bucket's kind."""
    dtype, result_dtype, lengths = bucket.dtype, bucket.result_dtype, [*map(buffers.length, shares)]
    staging = channel.staging_device(on_device=bucket.on_device, nbytes=sum(lengths))
    reducer = _SliceReducer(channel, bucket, op, staging, deterministic=deterministic)
    count = math.ceil(channel.limits.chunk_on(staging) / channel.size / result_dtype.itemsize)
    sources = [(buffers.chunks(parts, count * dtype.itemsize), Scratch(staging)) for parts in shares]
    result_chunks = buffers.chunks(results, count * result_dtype.itemsize)
    for _ in range(0, max(lengths), count * dtype.itemsize):
        result_chunk = next(result_chunks, [])
        result = buffers.buffer_for(result_chunk, staging)
        slices = [buffers.packed(next(chunks, []), staging, scratch).view(dtype) for chunks, scratch in sources]
        channel.reduce_slices(slices, result.view(result_dtype), (), reducer)
        buffers.unpack(result, result_chunk)


class _SliceReducer:
    """The `Reducer` for a bucket."""

    def __init__(
        self, channel: Channel, bucket: Bucket, op: str, staging: torch.device, *, deterministic: bool
    ) -> None:
        self._channel, self.op, self.positions = channel, op, channel.call.group.order or ()
        self._for_rows, self._for_own_row = Scratch(staging), Scratch(staging)
        # A mean of integers, or a count of bools, would cross between hosts in a much wider dtype.
        may_regroup = not deterministic and bucket.dtype is bucket.result_dtype
        is_by_host = may_regroup and staging == CPU and channel.transport.traits.shared_memory == "within each host"
        is_by_host &= bucket.nbytes >= channel.limits.least_by_host
        self.partial_dtype = working_dtype(bucket.dtype) if is_by_host else None

    def scratch(self, nbytes: int) -> torch.Tensor:
        return self._for_rows.take(nbytes)

    def reduce(self, rows: Parts, out: torch.Tensor) -> None:
        rows, me = self._channel.in_group_order(rows), self._channel.position
        if me > 1 and rows[me].data_ptr() == out.data_ptr():  # the sum of the first two rows would overwrite it
            rows[me] = self._for_own_row.take(out.nbytes).view(out.dtype).copy_(out)
        reduce_locally(rows, self.op, out)

    def reduce_some(self, rows: Parts, partial: torch.Tensor) -> None:
        reduce_locally(rows, "sum" if self.op == "mean" else self.op, partial)

    def reduce_partials(self, partials: Parts, out: torch.Tensor) -> None:
        reduce_locally(partials, self.op, out, self._channel.size)


_Algorithm = Callable[[Channel, torch.Tensor, torch.Tensor, _SliceReducer], None]
"""All-reduces one flat chunk into another, which may have the same memory."""


def _choose_algorithm(
    channel: Channel, bucket: Bucket, reducer: _SliceReducer, staging: torch.device, *, deterministic: bool
) -> tuple[_Algorithm, int]:
    """Also returns the bytes of a chunk."""
    size = channel.limits.chunk_on(staging)
    backend = channel.backend.traits
    needs_no_packing = len(bucket.indices) == 1 and not bucket.on_device
    if staging == CPU and channel.shared:
        return _reduce_by_slices, size // 2
    if not deterministic and (reducer.partial_dtype is None or backend.slow == "all_to_all"):
        is_right = bucket.dtype is bucket.result_dtype and _for_backend(bucket.dtype, reducer.op) in backend.reducible
        if is_right and (channel.is_large or backend.slow != "all_reduce"):
            return _reduce_by_backend, size * backend.chunks_per_reduce if needs_no_packing else size
    size = size // 2 if staging == CPU else size  # smaller slices stay in the CPU's cache
    is_small = bucket.nbytes <= channel.limits.eager and staging == CPU
    return _reduce_by_tree if channel.is_large and is_small and not deterministic else _reduce_by_slices, size


def _for_backend(dtype: torch.dtype, op: str) -> tuple[torch.dtype, str]:
    op = "sum" if op == "mean" else op
    return dtype.to_real() if dtype.is_complex and op == "sum" else dtype, op


def _reduce_by_backend(channel: Channel, source: torch.Tensor, result: torch.Tensor, reducer: _SliceReducer) -> None:
    dtype, op = _for_backend(result.dtype, reducer.op)
    buffers.pack([source], result)
    channel.all_reduce(result.view(dtype), op)
    if reducer.op == "mean":
        divide(result, channel.size)


def _reduce_by_slices(channel: Channel, source: torch.Tensor, result: torch.Tensor, reducer: _SliceReducer) -> None:
    """A reduce-scatter and then an all-gather. Together they move no more than a ring does."""
    each, extra = divmod(source.numel(), channel.size)
    counts = [each + 1] * extra + [each] * (channel.size - extra)
    parts = result.split_with_sizes(counts)
    slices = parts if source.data_ptr() == result.data_ptr() else source.split_with_sizes(counts)
    channel.reduce_slices(slices, parts[channel.position], parts, reducer)


def _reduce_by_tree(channel: Channel, source: torch.Tensor, result: torch.Tensor, reducer: _SliceReducer) -> None:
    partial = source.to(working_dtype(result.dtype), copy=True)
    _up_a_tree(channel, partial, lambda rows: reducer.reduce_some(rows, partial))
    if reducer.op == "mean":
        divide(partial, channel.size)
    result.copy_(partial)


def _up_a_tree(channel: Channel, partial: torch.Tensor, merge: Callable[[Sequence[torch.Tensor]], None]) -> None:
    """All-reduce a few bytes in a large group, at a cost that grows with the logarithm of its size.

    `merge` reduces the rows that it is given into the first, which is `partial`.
    """
    branches = channel.limits.branches
    stride = 1
    while stride < channel.size:
        sends, receives = [EMPTY] * channel.size, [EMPTY] * channel.size
        parent = channel.position - channel.position % (stride * branches)
        family = range(parent, channel.size, stride)[:branches]
        rows = {child: torch.empty_like(partial) for child in family[1:]} if channel.position == family[0] else {}
        for child, row in rows.items():
            receives[child] = buffers.as_bytes(row)
        if channel.position in family[1:]:
            sends[family[0]] = buffers.as_bytes(partial)
        channel.all_to_all(sends, receives)
        if rows:
            merge([partial, *rows.values()])
        stride *= branches
    channel.broadcast([partial], 0)


def merge_texts(channel: Channel, text: bytes, longest: int, merge: Callable[[Sequence[bytes]], bytes]) -> bytes:
    """`_up_a_tree` for texts of at most `longest` bytes. They are padded with spaces, so must not end in one."""
    padded = bytearray(text.ljust(longest))

    def merge_rows(rows: Sequence[torch.Tensor]) -> None:
        memoryview(padded)[:] = merge([bytes(buffers.memory_of(row)).rstrip() for row in rows]).ljust(longest)

    _up_a_tree(channel, buffers.from_bytes(padded), merge_rows)
    return bytes(padded).rstrip()
