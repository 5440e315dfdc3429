"""The backend of a job of one process, and the transport of any group of one rank."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._waiting import Wait
from .backend import Backend, Connection, GroupSpec, NativeGroup
from .interface import Transport


class SingleTransport(Transport):
    """With no peers, every collective is already complete."""

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        return [memoryview(b"")]

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        pass

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        pass

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        pass

    def close(self, *, broken: bool) -> None:
        pass


class SingleBackend(Backend):
    name = "single"
    rank = 0
    size = 1

    def create_group(self, spec: GroupSpec, seconds: float) -> Connection:
        return Connection(spec, SingleTransport(), NativeGroup())

    def close(self) -> None:
        pass
