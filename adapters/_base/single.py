"""The backend of a job of one process, and the channel of any group of one rank."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Sequence

import torch

from .backend import Backend, Blueprint, Channel, DirectChannel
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


class Mailbox(SoloChannel, DirectChannel):
    """What a rank sends to itself. It keeps a copy, since a send that blocked could only hang."""

    def __init__(self) -> None:
        self._messages: defaultdict[int, deque[torch.Tensor]] = defaultdict(deque)
        self._posted = threading.Condition()

    def send(self, messages: Sequence[torch.Tensor], peer: int, tag: int, wait: Wait, *, expected: bool) -> None:
        with self._posted:
            self._messages[tag].extend(message.clone() for message in messages)
            self._posted.notify_all()

    def receive(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, wait: Wait, *, expected: bool) -> None:
        def ready(seconds: float) -> bool:
            with self._posted:
                return self._posted.wait_for(lambda: len(self._messages[tag]) >= len(buffers), seconds)

        wait(ready)
        for buffer in buffers:
            message = self._messages[tag].popleft()
            buffer[: len(message)] = message


class SingleBackend(Backend):
    name = "single"
    rank = 0
    size = 1

    def make(self, blueprint: Blueprint, seconds: float) -> Channel:
        return SoloChannel()

    def close(self) -> None:
        pass
