"""First contact through Horovod."""

from __future__ import annotations

import horovod.torch as hvd

from .._base import buffers
from .._base.backend import Bootstrap
from .._base.waiting import Wait
from .engine import finish


class HorovodBootstrap(Bootstrap):
    def __init__(self) -> None:
        self.rank = hvd.rank()
        self.size = hvd.size()

    def share(self, mine: bytes, wait: Wait) -> list[bytes]:
        # An all-to-all, since it also says how long each part is.
        copies = buffers.from_bytes(bytearray(mine * self.size))
        handle = hvd.alltoall_async(copies, [len(mine)] * self.size, name="rankgroup.init")
        joined, lengths = finish(handle, wait)
        return [part.numpy().tobytes() for part in joined.split(lengths.tolist())]

    def close(self, wait: Wait) -> None:
        pass
