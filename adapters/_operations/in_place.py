"""all_reduce_ and broadcast_."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from .._lanes.lane import LEAVES_RECORDED
from .._lanes.watch import Watch
from .._values import tensors
from .._values.parcel import Body, Parcel
from .._values.targets import Targets
from . import opening, reducing
from .arithmetic import result_dtype
from .link import Link
from .opening import NO_PARCEL, Opening
from .operation import Operation


class _InPlace(Operation):
    def __init__(self, value: Any) -> None:
        self._value = list(value) if hasattr(value, "__next__") else value
        self._targets = Targets(self._value)
        self._was_written = True
        self.leaves = [*map(tensors.spec, self._targets.tensors[:LEAVES_RECORDED])]
        self.leaf_count = len(self._targets.tensors)

    def communicate(self, watch: Watch) -> None:
        with self._targets.writable():
            self._fill(Link(watch))

    def result(self) -> Any:
        if self._was_written:
            self._targets.write_back()
        return self._value

    @abstractmethod
    def _fill(self, link: Link) -> None: ...


class AllReduceInPlace(_InPlace):
    def __init__(self, value: Any, op: str, *, deterministic: bool, checks: bool) -> None:
        self._op = op
        super().__init__(value)
        self.terms = reducing.terms(self._targets.outline, op, deterministic)
        self._deterministic = deterministic
        self._checks = checks
        self._buckets = reducing.buckets(self._targets.dense, self._targets.dense)
        for dtype, *_ in self._buckets:
            if (result := result_dtype(dtype, self._op)) is not dtype:
                raise TypeError(f"the {self._op} of {dtype} is {result}, which cannot be put in place; use all_reduce")

    def _fill(self, link: Link) -> None:
        reducing.all_reduce(link, self._buckets, self._op, deterministic=self._deterministic, checks=self._checks)


class BroadcastInPlace(_InPlace):
    def __init__(self, value: Any, root: int, *, checks: bool) -> None:
        super().__init__(value)
        self.terms = {"value": self._targets.outline}
        self._root = root
        self._checks = checks

    def _fill(self, link: Link) -> None:
        body, root = Body.of(self._targets.dense), self._root
        self._was_written = link.me != root
        if not link.is_large and reducing.rides(body, link):
            sinks = [body if member == root else NO_PARCEL.body for member in range(link.size)]
            Opening(link, [Parcel(b"", body) if link.me == root else NO_PARCEL] * link.size).deliver(sinks, root)
            return
        if self._checks:
            opening.check(link)
        link.stream_broadcast(body.host, root)
        link.stream_broadcast(body.device, root, on_device=True)
