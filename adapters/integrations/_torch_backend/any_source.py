"""`dist.recv` without a source."""

import math
import sys
import time
from collections.abc import Sequence

from ... import _thread_pool
from ..._api.point_to_point import senders_among, start_message
from ..._call_site import site_of
from ..._communicator import work as core
from ..._future import Future, completed, drop_tracebacks
from .request import Tensors
from .work import Work


class AnySource:
    """One group's receives with one tag. They look for their senders in turn, so that no two find the same send."""

    def __init__(self, context: str, ranks: Sequence[int], rank: int, tag: int) -> None:
        self._context, self._ranks, self._tag = context, ranks, tag
        self._senders = senders_among(context, [each for each in ranks if each != rank], tag)
        self._latest_search = completed(None)
        self._destroyed_at = math.inf

    def start_clocks(self) -> None:
        self._destroyed_at = time.monotonic()

    def receive(self, outputs: Tensors, timeout: float) -> Work:
        if self._latest_search.is_done and (sender := self._senders.waiting()) is not None:
            work = Work(outputs, start_message(self._context, "recv", outputs, sender, self._tag, timeout))
            work.source = self._ranks.index(sender)
            return work

        previous, search, received = self._latest_search, Future[None](), Future[None](site_of(sys._getframe()))
        work, waits = Work(outputs, core.Work(received)), list[float]()
        self._latest_search, work.start_clock = search, lambda: None if waits else waits.append(time.monotonic())

        def search_and_receive() -> None:
            try:
                try:
                    previous.result()
                    sender = self._senders.find(timeout, lambda: waits[0] if waits else self._destroyed_at)
                    receiving = start_message(self._context, "recv", outputs, sender, self._tag, timeout)
                finally:
                    search.set_result(None)
                work.source = self._ranks.index(sender)
                received.set_result(receiving.wait())
            except Exception as error:
                drop_tracebacks(error)
                received.set_error(error)

        _thread_pool.submit(search_and_receive)
        return work
