"""The primitives on Horovod."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import horovod.torch as hvd
import torch

from .._base import buffers
from .._base.backend import CPU, Blueprint, Channel
from .._base.waiting import Wait
from . import engine

_OPS = {"sum": hvd.Sum, "prod": hvd.Product, "min": hvd.Min, "max": hvd.Max}
_FEW = 8


class HorovodChannel(Channel):
    """Names every operation: Horovod's automatic names drift apart between members and non-members.

    One primitive is in flight at a time, so a name can repeat, and is then served from Horovod's cache.
    """

    def __init__(self, process_set: Any, blueprint: Blueprint, *, owned: bool) -> None:
        self._set = process_set
        self._members = blueprint.members
        self._name = f"rankgroup.{blueprint.name}.{blueprint.key}"
        self._owned = owned

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        outbox = buffers.from_bytes(bytearray().join(messages))
        joined, sizes = engine.all_to_all(outbox, [len(each) for each in messages], self._name, self._set, wait)
        inbox = memoryview(joined.numpy())  # type: ignore[arg-type]
        return [inbox[end - size : end] for end, size in zip(accumulate(sizes), sizes, strict=True)]

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        outbox = buffers.packed([each for each in sends if each.numel()], CPU)
        joined, _ = engine.all_to_all(outbox, [len(each) for each in sends], f"{self._name}.data", self._set, wait)
        buffers.unpack(joined, receives)

    def all_gather(self, places: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        if len(places) > _FEW:
            super().all_gather(places, own, wait)
        else:  # in place and in one cycle, where Horovod's own would fill a new tensor
            engine.run([partial(self._broadcast, each, root) for root, each in enumerate(places) if len(each)], wait)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        engine.run([partial(self._broadcast, buffer, root)], wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        engine.run([lambda: hvd.allreduce_async_(buffer, op=_OPS[op], name=self._name, process_set=self._set)], wait)

    def native(self) -> Any:
        return self._set

    def close(self, *, broken: bool) -> None:
        if self._owned and engine.is_running():
            hvd.remove_process_set(self._set)

    def _broadcast(self, buffer: torch.Tensor, root: int) -> Any:
        return hvd.broadcast_async_(buffer, self._members[root], name=f"{self._name}.{root}", process_set=self._set)
