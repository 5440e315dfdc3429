"""The algorithms that reduce contiguous tensors between members.

`sources` and `results` are lists of tensors, which the buckets index. A result may be its own source.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .._transport import buffers, row_buffer
from .._transport.buffers import Parts, Scratch
from .._transport.interface import CPU
from . import limits, tree_reduce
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
        if 0 < size * channel.size <= row_buffer.CAPACITY and result_dtype is dtype:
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
    backend = channel.backend
    for bucket in buckets:
        dtype, result_dtype, on_device, indices, nbytes = bucket
        staging = channel.staging_device(on_device=on_device, nbytes=nbytes)
        reducer = _SliceReducer(channel, bucket, op, staging, deterministic=deterministic)
        backend_op = "sum" if op == "mean" else op
        backend_dtype = dtype.to_real() if dtype.is_complex and backend_op == "sum" else dtype
        by_backend = not deterministic and dtype is result_dtype and (backend_dtype, backend_op) in backend.reducible
        in_one_segment = channel.is_on_one_host and staging == CPU
        by_backend &= channel.is_large or not backend.is_slow_to_reduce
        by_backend &= not (in_one_segment or reducer.partial_dtype)
        by_tree = channel.is_large and not deterministic and nbytes <= limits.EAGER and staging == CPU

        size = limits.chunk(staging)
        if staging == CPU and not by_backend:
            size //= 2  # smaller slices stay in the CPU's cache
        if (by_backend or in_one_segment) and len(indices) == 1 and not on_device:  # no scratch memory for packing
            size *= (backend if by_backend else channel.transport).chunks_per_reduce
        count = max(size // result_dtype.itemsize, 1)
        source_chunks = buffers.chunks([sources[index] for index in indices], count * dtype.itemsize)
        result_chunks = buffers.chunks([results[index] for index in indices], count * result_dtype.itemsize)
        for_results, for_sources = Scratch(staging), Scratch(staging)
        for source_chunk, result_chunk in zip(source_chunks, result_chunks, strict=True):
            result = buffers.buffer_for(result_chunk, staging, for_results)
            in_place = by_backend or sources is results
            source = result if in_place else buffers.buffer_for(source_chunk, staging, for_sources)
            buffers.pack(source_chunk, source)
            if by_backend:
                channel.all_reduce(result.view(backend_dtype), backend_op)
                if op == "mean":
                    divide(result.view(result_dtype), channel.size)
            elif by_tree:
                _reduce_by_tree(channel, source.view(dtype), result.view(result_dtype), op)
            else:
                _reduce_by_slices(channel, source.view(dtype), result.view(result_dtype), reducer)
            buffers.unpack(result, result_chunk)


def reduce_scatter_in_chunks(
    channel: Channel, bucket: Bucket, shares: Sequence[Parts], results: Parts, op: str, *, deterministic: bool
) -> None:
    """`shares[i]` is the part of each source that member i reduces. All are of the bucket's kind."""
    dtype, result_dtype, lengths = bucket.dtype, bucket.result_dtype, [*map(buffers.length, shares)]
    staging = channel.staging_device(on_device=bucket.on_device, nbytes=sum(lengths))
    reducer = _SliceReducer(channel, bucket, op, staging, deterministic=deterministic)
    count = math.ceil(limits.chunk(staging) / channel.size / result_dtype.itemsize)
    source_chunks = [buffers.chunks(parts, count * dtype.itemsize) for parts in shares]
    result_chunks = buffers.chunks(results, count * result_dtype.itemsize)
    for _ in range(0, max(lengths), count * dtype.itemsize):
        result_chunk = next(result_chunks, [])
        result = buffers.buffer_for(result_chunk, staging)
        slices = [buffers.packed(next(chunks, []), staging).view(dtype) for chunks in source_chunks]
        channel.reduce_slices(slices, result.view(result_dtype), (), reducer)
        buffers.unpack(result, result_chunk)


class _SliceReducer:
    """The `Reducer` for a bucket."""

    def __init__(
        self, channel: Channel, bucket: Bucket, op: str, staging: torch.device, *, deterministic: bool
    ) -> None:
        self._channel, self._op = channel, op
        self.scratch, self._for_own_row = Scratch(staging).take, Scratch(staging)
        # A mean of integers, or a count of bools, would cross between hosts in a much wider dtype.
        may_regroup = not deterministic and bucket.dtype is bucket.result_dtype
        is_by_host = may_regroup and staging == CPU and channel.goes_by_host(bucket.nbytes)
        self.partial_dtype = working_dtype(bucket.dtype) if is_by_host else None

    def reduce(self, rows: Parts, out: torch.Tensor) -> None:
        rows, me = self._channel.in_group_order(rows), self._channel.position
        if me > 1 and rows[me].data_ptr() == out.data_ptr():  # the sum of the first two rows would overwrite it
            rows[me] = self._for_own_row.take(out.nbytes).view(out.dtype).copy_(out)
        reduce_locally(rows, self._op, out)

    def reduce_some(self, rows: Parts, partial: torch.Tensor) -> None:
        reduce_locally(rows, "sum" if self._op == "mean" else self._op, partial)

    def reduce_partials(self, partials: Parts, out: torch.Tensor) -> None:
        reduce_locally(partials, self._op, out, self._channel.size)


def _reduce_by_slices(channel: Channel, source: torch.Tensor, result: torch.Tensor, reducer: _SliceReducer) -> None:
    """A reduce-scatter and then an all-gather of one chunk. Together they move no more than a ring does."""
    each, extra = divmod(source.numel(), channel.size)
    counts = [each + 1] * extra + [each] * (channel.size - extra)
    parts = result.split_with_sizes(counts)
    slices = parts if source.data_ptr() == result.data_ptr() else source.split_with_sizes(counts)
    channel.reduce_slices(slices, parts[channel.position], parts, reducer)


def _reduce_by_tree(channel: Channel, source: torch.Tensor, result: torch.Tensor, op: str) -> None:
    partial = source.to(working_dtype(result.dtype), copy=True)
    tree_reduce.all_reduce(channel, partial, lambda rows: reduce_locally(rows, "sum" if op == "mean" else op, partial))
    if op == "mean":
        divide(partial, channel.size)
    result.copy_(partial)
