"""all_reduce_ and broadcast_."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from .._lanes.lane import LEAVES_RECORDED
from .._lanes.watch import Watch
from .._values import tensors
from .._values.parcel import Body, Parcel
from .._values.targets import Targets
from . import reducing
from .arithmetic import result_dtype
from .link import Link
from .opening import NO_PARCEL, Opening
from .operation import Operation


class _InPlace(Operation):
    def __init__(self, value: Any) -> None:
        self._value = list(value) if isinstance(value, Iterator) else value
        self._targets = Targets(self._value)
        self._was_written = True
        self.terms = {"value": self._targets.outline}
        self.leaves = [tensors.spec(each) for each in self._targets.tensors[:LEAVES_RECORDED]]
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
        for dtype in {each.dtype for each in self._targets.flat}:
            if (result := result_dtype(dtype, self._op)) is not dtype:
                raise TypeError(f"the {self._op} of {dtype} is {result}, which cannot be put in place; use all_reduce")

    def _fill(self, link: Link) -> None:
        flat = self._targets.flat
        reducing.all_reduce(link, flat, flat, self._op, deterministic=self._deterministic, opens=self._checks)


class BroadcastInPlace(_InPlace):
    def __init__(self, value: Any, root: int, *, checks: bool) -> None:
        super().__init__(value)
        self._root = root
        self._checks = checks

    def _fill(self, link: Link) -> None:
        flat, root = self._targets.flat, self._root
        body = Body.of(tensors.raw(each) for each in flat)
        self._was_written = link.me != root
        if self._checks or reducing.is_small(flat, link.size):
            parcel = Parcel(b"", body) if link.me == root else NO_PARCEL
            sinks = [body if member == root else NO_PARCEL.body for member in range(link.size)]
            Opening(link, [parcel] * link.size).deliver(sinks, root)
        else:
            link.stream_broadcast(body.host, root)
            link.stream_broadcast(body.device, root, on_device=True)
