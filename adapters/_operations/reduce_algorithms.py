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
    """An all-reduce of any size: by the backend where it computes the right result, and otherwise by ourselves."""
    transport = channel.transport
    for bucket in buckets:
        dtype, result_dtype, on_device, indices, nbytes = bucket
        staging = channel.staging_device(on_device=on_device, nbytes=nbytes)
        backend_op = "sum" if op == "mean" else op
        backend_dtype = dtype.to_real() if dtype.is_complex and backend_op == "sum" else dtype
        by_backend = not deterministic and dtype is result_dtype and (backend_dtype, backend_op) in transport.reducible
        by_backend &= channel.is_large or not transport.is_slow_to_reduce
        by_tree = channel.is_large and not deterministic and nbytes <= limits.EAGER and staging == CPU

        size = limits.chunk(staging)
        if staging == CPU and not by_backend:
            size //= 2  # smaller slices stay in the CPU's cache
        if by_backend and len(indices) == 1 and not on_device:  # one tensor needs no scratch memory for packing
            size *= transport.chunks_per_reduce
        count = max(size // result_dtype.itemsize, 1)
        source_chunks = buffers.chunks([sources[index] for index in indices], count * dtype.itemsize)
        result_chunks = buffers.chunks([results[index] for index in indices], count * result_dtype.itemsize)
        for_results, for_sources, for_rows = Scratch(staging), Scratch(staging), Scratch(staging)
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
                _reduce_by_slices(channel, bucket, source, result, op, for_rows)
            buffers.unpack(result, result_chunk)


def reduce_scatter_in_chunks(
    channel: Channel, buckets: Sequence[Bucket], shares: Sequence[Parts], results: Parts, op: str
) -> None:
    """`shares[i]` is the part of each source that member i reduces."""
    for bucket in buckets:
        dtype, result_dtype, on_device, indices, _ = bucket
        sources = [[share[index] for index in indices] for share in shares]
        staging = channel.staging_device(on_device=on_device, nbytes=sum(map(buffers.length, sources)))
        count = math.ceil(limits.chunk(staging) / channel.size / result_dtype.itemsize)
        source_chunks = [buffers.chunks(parts, count * dtype.itemsize) for parts in sources]
        result_chunks = buffers.chunks([results[index] for index in indices], count * result_dtype.itemsize)
        for_rows = Scratch(staging)
        for _ in range(0, max(map(buffers.length, sources)), count * dtype.itemsize):
            result_chunk = next(result_chunks, [])
            result = buffers.buffer_for(result_chunk, staging)
            slices = [buffers.packed(next(chunks, []), staging) for chunks in source_chunks]
            _reduce_own_slice(channel, bucket, slices, result, op, for_rows)
            buffers.unpack(result, result_chunk)


def _reduce_by_slices(
    channel: Channel, bucket: Bucket, source: torch.Tensor, result: torch.Tensor, op: str, scratch: Scratch
) -> None:
    """A reduce-scatter and then an all-gather of one chunk's bytes. Together they move no more than a ring does."""
    each, extra = divmod(source.nbytes // bucket.dtype.itemsize, channel.size)
    counts = [each + (member < extra) for member in range(channel.size)]
    slices = parts = result.split_with_sizes([count * bucket.result_dtype.itemsize for count in counts])
    if source is not result:
        slices = source.split_with_sizes([count * bucket.dtype.itemsize for count in counts])
    _reduce_own_slice(channel, bucket, slices, parts[channel.position], op, scratch)
    channel.all_gather(parts)


def _reduce_own_slice(
    channel: Channel, bucket: Bucket, slices: Parts, out: torch.Tensor, op: str, scratch: Scratch
) -> None:
    """Send each member its slice of bytes, and reduce those that arrive into `out`. That may be this member's slice."""
    me, own = channel.position, slices[channel.position]
    needs_copy = me > 1 and own.data_ptr() == out.data_ptr()  # the sum of the first two rows would overwrite it
    sizes = [own.nbytes if member != me or needs_copy else 0 for member in range(channel.size)]
    rows = [*scratch.take(sum(sizes)).split_with_sizes(sizes)]
    channel.all_to_all(slices, rows)
    if own.nbytes:
        rows[me] = rows[me].copy_(own) if needs_copy else own
        reduce_locally([row.view(bucket.dtype) for row in rows], op, out.view(bucket.result_dtype))


def _reduce_by_tree(channel: Channel, source: torch.Tensor, result: torch.Tensor, op: str) -> None:
    partial = source.to(working_dtype(result.dtype), copy=True)
    tree_reduce.all_reduce(channel, partial, lambda rows: reduce_locally(rows, "sum" if op == "mean" else op, partial))
    if op == "mean":
        divide(partial, channel.size)
    result.copy_(partial)
