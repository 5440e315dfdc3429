"""The algorithms that reduce contiguous tensors between members.

`sources` and `results` are lists of tensors, which the buckets index. A result may be its own source.
"""

from __future__ import annotations

import math
import sys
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
        slicer = _Slicer(channel, bucket, op, staging, deterministic=deterministic)
        backend_op = "sum" if op == "mean" else op
        backend_dtype = dtype.to_real() if dtype.is_complex and backend_op == "sum" else dtype
        by_backend = not deterministic and dtype is result_dtype and (backend_dtype, backend_op) in backend.reducible
        by_backend &= (channel.is_large or not backend.is_slow_to_reduce) and not slicer.is_in_shared_memory
        by_tree = channel.is_large and not deterministic and nbytes <= limits.EAGER and staging == CPU

        size = limits.chunk(staging)
        if staging == CPU and not by_backend:
            size = min(size // 2, slicer.max_slice * channel.size)  # smaller slices stay in the CPU's cache
        if by_backend and len(indices) == 1 and not on_device:  # one tensor needs no scratch memory for packing
            size *= backend.chunks_per_reduce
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
                slicer.all_reduce(source, result)
            buffers.unpack(result, result_chunk)


def reduce_scatter_in_chunks(
    channel: Channel, bucket: Bucket, shares: Sequence[Parts], results: Parts, op: str, *, deterministic: bool
) -> None:
    """`shares[i]` is the part of each source that member i reduces. All are of the bucket's kind."""
    dtype, result_dtype, lengths = bucket.dtype, bucket.result_dtype, [*map(buffers.length, shares)]
    staging = channel.staging_device(on_device=bucket.on_device, nbytes=sum(lengths))
    slicer = _Slicer(channel, bucket._replace(nbytes=sum(lengths)), op, staging, deterministic=deterministic)
    count = math.ceil(min(limits.chunk(staging) / channel.size, slicer.max_slice) / result_dtype.itemsize)
    source_chunks = [buffers.chunks(parts, count * dtype.itemsize) for parts in shares]
    result_chunks = buffers.chunks(results, count * result_dtype.itemsize)
    for _ in range(0, max(lengths), count * dtype.itemsize):
        result_chunk = next(result_chunks, [])
        result = buffers.buffer_for(result_chunk, staging)
        slicer.reduce_scatter([buffers.packed(next(chunks, []), staging) for chunks in source_chunks], result)
        buffers.unpack(result, result_chunk)


class _Slicer:
    """Reduces a bucket's chunks, as bytes, with each member reducing one slice."""

    def __init__(
        self, channel: Channel, bucket: Bucket, op: str, staging: torch.device, *, deterministic: bool
    ) -> None:
        self._channel, self._dtype, self._result_dtype, self._op = channel, bucket.dtype, bucket.result_dtype, op
        self._for_rows, self._for_own_row = Scratch(staging), Scratch(staging)
        # A mean of integers, or a count of bools, would cross in a much wider dtype.
        may_regroup = not deterministic and bucket.dtype is bucket.result_dtype
        self._is_by_host = staging == CPU and may_regroup and channel.goes_by_host(bucket.nbytes)
        self.is_in_shared_memory = self._is_by_host or (staging == CPU and channel.is_on_one_host)
        self.max_slice = channel.transport.max_slice if self.is_in_shared_memory else sys.maxsize

    def all_reduce(self, source: torch.Tensor, result: torch.Tensor) -> None:
        """A reduce-scatter and then an all-gather. Together they move no more than a ring does."""
        channel = self._channel
        each, extra = divmod(source.nbytes // self._dtype.itemsize, channel.size)
        counts = [each + 1] * extra + [each] * (channel.size - extra)
        slices = parts = result.split_with_sizes([count * self._result_dtype.itemsize for count in counts])
        if source is not result:
            slices = source.split_with_sizes([count * self._dtype.itemsize for count in counts])
        self.reduce_scatter(slices, parts[channel.position])
        channel.all_gather(parts)

    def reduce_scatter(self, slices: Parts, out: torch.Tensor) -> None:
        """Send each member its slice, and reduce those that arrive into `out`. That may be this member's slice."""
        channel, dtype = self._channel, self._dtype
        if self._is_by_host:
            rows, dtype = channel.gather_partials(slices, self._partial_of), working_dtype(dtype)
        else:
            rows, me = channel.gather_slices(slices, self._for_rows), channel.position
            if me > 1 and rows[me].data_ptr() == out.data_ptr():  # the sum of the first two rows would overwrite it
                rows[me] = self._for_own_row.take(out.nbytes).copy_(out)
        if out.nbytes:
            reduce_locally([row.view(dtype) for row in rows], self._op, out.view(self._result_dtype), channel.size)

    def _partial_of(self, rows: Parts) -> torch.Tensor:
        """One host's contribution. Half precision stays in float32, so that it is rounded only once."""
        partial = torch.empty(rows[0].nbytes // self._dtype.itemsize, dtype=working_dtype(self._dtype), device=CPU)
        if partial.nbytes:
            reduce_locally([row.view(self._dtype) for row in rows], "sum" if self._op == "mean" else self._op, partial)
        return buffers.as_bytes(partial)


def _reduce_by_tree(channel: Channel, source: torch.Tensor, result: torch.Tensor, op: str) -> None:
    partial = source.to(working_dtype(result.dtype), copy=True)
    tree_reduce.all_reduce(channel, partial, lambda rows: reduce_locally(rows, "sum" if op == "mean" else op, partial))
    if op == "mean":
        divide(partial, channel.size)
    result.copy_(partial)
