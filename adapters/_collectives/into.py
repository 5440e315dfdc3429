"""torch.distributed's `all_gather_single` and `reduce_scatter_single` on the CPU, which FSDP calls for every layer.

Their parts are equal and their output is given, so unlike our own calls they need no header and no copy of the result.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .._communicator.watchdog import Watchdog
from .._transport import buffers
from .._values import tensors
from .._values.targets import Targets
from . import handshake
from .channel import Channel
from .operation import Operation
from .plan import plan_for
from .reduce_algorithms import reduce_scatter_in_chunks


class _Into(Operation):
    """The caller has checked that both have elements and one dtype, and that one is a member's share of the other."""

    def __init__(self, output: torch.Tensor, source: torch.Tensor, op: str = "") -> None:
        self._targets, self._source, self._op = Targets(output), tensors.checked(source), op
        self._plan = plan = plan_for(None, (tensors.spec(self._source),), op)
        self.fields, self.leaves, self.leaf_count = (*plan.fields, ("parts", "equal")), plan.leaves, 1

    def result(self) -> Any:
        if self._loaded is not self._targets.tensors:
            self._targets.write_back()

    def arguments(self) -> Iterable[torch.Tensor]:
        return [self._source, *self._targets.tensors]

    def _load(self) -> tuple[torch.Tensor, torch.Tensor]:
        self._loaded = self._targets.load()
        return self._loaded[0], tensors.dense(self._source)


class AllGatherInto(_Into):
    def communicate(self, watchdog: Watchdog) -> None:
        channel, (output, source) = Channel(watchdog), self._load()
        if (size := source.nbytes) <= channel.max_eager_call:
            whole = buffers.memory_of(output)
            for member, payload in enumerate(handshake.exchange_payloads(channel, [source], size)):
                whole[member * size : (member + 1) * size] = payload[:size]
            return
        handshake.check_signatures(channel)
        with self._targets.writable():
            parts = buffers.as_bytes(output).split_with_sizes([size] * channel.size)
            own = parts[channel.position]
            is_inside = 0 < abs(source.data_ptr() - own.data_ptr()) < size
            buffers.pack([source.clone() if is_inside else source], own)
            if channel.size > 1:
                channel.all_to_all_in_chunks([[own]] * channel.size, [[part] for part in parts], size, is_gather=True)


class ReduceScatterInto(_Into):
    def __init__(self, output: torch.Tensor, source: torch.Tensor, op: str) -> None:
        super().__init__(output, source, op)
        if (bucket := self._plan.buckets[0]).result_dtype is not bucket.dtype:
            raise TypeError(f"the {op} of {bucket.dtype} is {bucket.result_dtype}, which does not fit the output")

    def communicate(self, watchdog: Watchdog) -> None:
        channel, (output, source) = Channel(watchdog), self._load()
        handshake.check_signatures(channel)
        offset = output.data_ptr() - source.data_ptr()
        if -output.nbytes < offset < source.nbytes and offset != channel.position * output.nbytes:
            source = source.clone()  # the result would overwrite a part that has not been sent
        with self._targets.writable():
            parts = buffers.as_bytes(source).split_with_sizes([output.nbytes] * channel.size)
            shares, bucket = [[part] for part in parts], self._plan.buckets[0]
            reduce_scatter_in_chunks(channel, bucket, shares, [output], self._op, deterministic=False)
