"""A value on its way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from .._base import buffers


class Body(NamedTuple):
    """Dense tensors, whose bytes travel. Accelerator data is kept apart, since it may travel by another route."""

    host: list[torch.Tensor]
    device: list[torch.Tensor]

    @classmethod
    def of(cls, buffers: Iterable[torch.Tensor] = ()) -> Body:
        body = cls([], [])
        for buffer in buffers:
            (body.host if buffer.is_cpu else body.device).append(buffer)
        return body

    def copy_from(self, other: Body) -> None:
        for sink, source in zip((*self.host, *self.device), (*other.host, *other.device), strict=True):
            buffers.pack([source], sink)


class Parcel(NamedTuple):
    head: bytes  # from which the receiver can tell what the body is
    body: Body
    records: Mapping[str, type] = MappingProxyType({})  # not sent: its classes that pickle cannot name
    specs: Sequence[Sequence[Any]] = ()  # each buffer's kind, dtype and shape, as in the head
    tracked: Sequence[torch.Tensor] = ()  # not sent: the tensors that the head marks as requiring grad
