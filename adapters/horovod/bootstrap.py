"""Bootstrapping through Horovod."""

from __future__ import annotations

import horovod.torch as hvd

from .._transport import buffers
from .._transport.backend import Bootstrap
from .._waiting import Wait
from . import rendezvous
from .engine import all_to_all


class HorovodBootstrap(Bootstrap):
    def __init__(self) -> None:
        self.rank = hvd.rank()
        self.size = hvd.size()
        rendezvous.clear()

    def all_gather(self, mine: bytes, wait: Wait) -> list[bytes]:
        # An all-to-all, since it also says how long each part is.
        copies = buffers.from_bytes(bytearray(mine * self.size))
        joined, lengths = all_to_all(copies, [len(mine)] * self.size, "rankgroup.init", hvd.global_process_set, wait)
        return [part.numpy().tobytes() for part in joined.split_with_sizes(lengths)]

    def close(self, wait: Wait) -> None:
        pass
