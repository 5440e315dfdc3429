"""all_reduce_ and broadcast_."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from .._communicator.watchdog import Watchdog
from .._transport import buffers
from .._values.message import Payload
from .._values.targets import Targets
from . import handshake
from .channel import Channel
from .operation import Operation
from .plan import leaves_by_place, plan_for
from .reduce_algorithms import reduce_in_chunks, reduce_payloads


class _InPlace(Operation):
    _needs_write_back = False

    def __init__(self, value: Any, checks: bool, op: str = "", deterministic: bool = False) -> None:
        self._value = list(value) if hasattr(value, "__next__") else value
        self._checks, self._op, self._deterministic = checks, op, deterministic
        self._targets = targets = Targets(self._value)
        self._plan = plan = plan_for(targets.nest, targets.specs, op, deterministic)
        self.fields, self.leaves, self.leaf_count = plan.fields, plan.leaves, plan.leaf_count
        self.may_launch = plan.host_bytes == math.inf
        for dtype, result, _, _, _ in plan.buckets:
            if result is not dtype:
                raise TypeError(f"the {op} of {dtype} is {result}, which cannot be put in place; use all_reduce")

    def result(self) -> Any:
        if self._needs_write_back:
            self._targets.write_back()
        return self._value

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._targets.tensors

    def describe_leaves(self) -> dict[str, str]:
        return leaves_by_place(self._targets.nest, self._targets.specs)

    def _transfer(self, channel: Channel, move: Callable[[], None]) -> None:
        """For tensors that are not sent with the handshake."""
        if self._checks:
            handshake.check_signatures(channel)
        with self._targets.writable():
            move()
        if not self._checks and all(bucket.on_device for bucket in self._plan.buckets):
            channel.note_only_launches()


class AllReduceInPlace(_InPlace):
    def communicate(self, watchdog: Watchdog) -> None:
        channel, plan, tensors = Channel(watchdog), self._plan, self._targets.load()
        self._needs_write_back = tensors is not self._targets.tensors
        if plan.host_bytes <= channel.max_eager_call:
            # Every member receives every input with the handshake, and reduces them itself.
            in_order = tensors if len(plan.buckets) == 1 else [tensors[index] for index in plan.order]
            payloads = handshake.exchange_payloads(channel, in_order, int(plan.host_bytes))
            reduce_payloads(channel, payloads, plan.buckets, tensors, self._op)
            return
        arguments = (channel, plan.buckets, tensors, tensors, self._op)
        self._transfer(channel, partial(reduce_in_chunks, *arguments, deterministic=self._deterministic))


class BroadcastInPlace(_InPlace):
    def __init__(self, value: Any, checks: bool, root: int) -> None:
        super().__init__(value, checks)
        self._root = root

    def communicate(self, watchdog: Watchdog) -> None:
        channel, tensors, root = Channel(watchdog), self._targets.load(), self._root
        is_root = channel.position == root
        self._needs_write_back = tensors is not self._targets.tensors and not is_root
        if self._plan.host_bytes <= channel.max_eager_call:
            payloads = handshake.exchange_payloads(channel, tensors if is_root else (), int(self._plan.host_bytes))
            if not is_root:
                buffers.fill(tensors, payloads[root])
            return
        payload = Payload.of(tensors)

        def move() -> None:
            channel.broadcast(payload.host, root)
            channel.broadcast(payload.device, root, on_device=True)

        self._transfer(channel, move)
