"""The backend of a job of one process, and the channel of any group of one rank."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .backend import Backend, Blueprint, Channel
from .waiting import Wait


class SoloChannel(Channel):
    """With no peer, every primitive is already done."""

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        return [memoryview(b"")]

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        pass

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        pass

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        pass

    def carrier(self, own: torch.device, wait: Wait) -> torch.device:
        return own

    def native(self) -> None:
        return None

    def close(self, *, broken: bool) -> None:
        pass


class SingleBackend(Backend):
    name = "single"
    rank = 0
    size = 1

    def make(self, blueprint: Blueprint, seconds: float) -> Channel:
        return SoloChannel()

    def close(self) -> None:
        pass
