"""The transport on Horovod."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import horovod.torch as hvd
import torch

from .._transport import buffers
from .._transport.backend import GroupSpec
from .._transport.interface import CPU, Traits, Transport
from .._waiting import Wait
from ..torch.lending import lent
from . import engine

_OPS = {"sum": hvd.Sum, "prod": hvd.Product, "min": hvd.Min, "max": hvd.Max}
_FEW = 8  # up to this many members, all_gather is one broadcast from each


class HorovodTransport(Transport):
    """Names every operation: Horovod's automatic names drift apart between members and non-members.

    Only one collective is in flight at a time, so a name can repeat, and is then served from Horovod's cache.
    """

    traits = Traits(slow="all_to_all")  # it needs a packed input, and fills a tensor of its own

    def __init__(self, process_set: Any, spec: GroupSpec) -> None:
        self._set = process_set
        self._members, self._rank = spec.members, hvd.rank()
        self._name = f"rankgroup.{spec.name}.{spec.generation}"

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        messages = [
            bytearray() if rank == self._rank else each for rank, each in zip(self._members, messages, strict=True)
        ]
        outbox = buffers.from_bytes(bytearray().join(messages))
        joined, sizes = engine.all_to_all(outbox, [len(each) for each in messages], self._name, self._set, wait)
        inbox = memoryview(joined.numpy())  # type: ignore[arg-type]
        return [inbox[end - size : end] for end, size in zip(accumulate(sizes), sizes, strict=True)]

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        outbox = buffers.packed([each for each in sends if each.numel()], CPU)
        joined, _ = engine.all_to_all(outbox, [each.nbytes for each in sends], f"{self._name}.data", self._set, wait)
        buffers.unpack(joined, receives)

    def all_gather(self, parts: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        if len(parts) > _FEW:
            super().all_gather(parts, own, wait)
        else:  # broadcasts work in place and share one cycle; Horovod's allgather would fill a new tensor
            with lent(parts, with_contents=True) as loans:
                starts = [partial(self._broadcast, each, root) for root, each in enumerate(loans) if each.nbytes]
                engine.run(starts, wait)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        is_root = self._members[root] == self._rank
        with nullcontext([buffer]) if is_root else lent([buffer], with_contents=False) as (loan,):
            engine.run([partial(self._broadcast, loan, root)], wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        with lent([buffer], with_contents=True) as (loan,):
            engine.run([lambda: hvd.allreduce_async_(loan, op=_OPS[op], name=self._name, process_set=self._set)], wait)

    def close(self, *, broken: bool) -> None:
        pass  # the process set belongs to the native group

    def _broadcast(self, buffer: torch.Tensor, root: int) -> Any:
        return hvd.broadcast_async_(buffer, self._members[root], name=f"{self._name}.{root}", process_set=self._set)
