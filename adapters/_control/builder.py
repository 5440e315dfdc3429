"""Making and closing native groups in the way that the backend demands."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterable
from dataclasses import astuple

from .._base.backend import Backend, Blueprint, Channel
from .._base.store import Connect, Store, dequeue, enqueue
from .._base.waiting import Wait
from .threads import Clerk, Listener

# Every member is present by now, so a call that is all but out of time still gets this long to connect.
_TO_CONNECT = 10.0


class Builder:
    """Each member makes and closes its own end, on the thread of the call."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._channels: dict[str, Channel] = {}

    def order(self, store: Store, action: str, blueprint: Blueprint) -> None:
        """The part of a "make" or a "close" that only the group's lowest rank does."""

    def make(self, blueprint: Blueprint, seconds: float, wait: Wait) -> Channel:
        self._channels[blueprint.key] = self.backend.make(blueprint, max(seconds, _TO_CONNECT))
        return self._channels[blueprint.key]

    def close(self, blueprint: Blueprint, wait: Wait) -> None:
        self._channels.pop(blueprint.key).close(broken=False)

    def stop(self) -> bool:
        """Take no more orders. False if one is still being carried out."""
        return True

    def close_all(self, *, broken: bool) -> None:
        while self._channels:
            self._channels.popitem()[1].close(broken=broken)


class OrderedBuilder(Builder):
    """A thread on each rank works through a queue of orders, which every queue gets in the same sequence.

    So overlapping groups cannot deadlock in the making, and where the backend needs non-members as well,
    they take part without their programs knowing.
    """

    def __init__(self, backend: Backend, clerk: Clerk, connect: Connect) -> None:
        super().__init__(backend)
        self._clerk = clerk
        self._failures: dict[str, Exception] = {}
        self._progress = threading.Condition()
        self._listener = Listener("builder", connect, self._obey)

    def order(self, store: Store, action: str, blueprint: Blueprint) -> None:
        text = json.dumps([action, *astuple(blueprint)])
        ranks: Iterable[int] = range(self.backend.size) if self.backend.makes_everywhere else blueprint.members
        me = str(self.backend.rank)
        while store.compare_set("turn", "", me).decode() != me:  # a job-wide lock, held for a few writes
            time.sleep(0.001)
        for rank in ranks:
            enqueue(store, f"orders/{rank}", text)
        store.delete_key("turn")

    def make(self, blueprint: Blueprint, seconds: float, wait: Wait) -> Channel:
        self._await(blueprint.key, wait, present=True)
        return self._channels[blueprint.key]

    def close(self, blueprint: Blueprint, wait: Wait) -> None:
        self._await(blueprint.key, wait, present=False)

    def stop(self) -> bool:
        self._clerk.attempt(lambda store: enqueue(store, f"orders/{self.backend.rank}", "null"))
        return self._listener.join()

    def _await(self, key: str, wait: Wait, *, present: bool) -> None:
        def settled() -> bool:
            return key in self._failures or (key in self._channels) == present

        def ready(seconds: float) -> bool:
            with self._progress:
                return self._progress.wait_for(settled, seconds)

        wait(ready)
        if key in self._failures:
            raise self._failures.pop(key)

    def _obey(self, store: Store) -> bool:
        order = json.loads(dequeue(store, f"orders/{self.backend.rank}"))
        if order is None:
            return False
        action, members, name, key, has_native = order
        try:
            if action == "make":
                self._channels[key] = self.backend.make(Blueprint(tuple(members), name, key, has_native), _TO_CONNECT)
            else:
                self._channels[key].close(broken=False)
                del self._channels[key]
        except Exception as error:
            self._failures[key] = error
        with self._progress:
            self._progress.notify_all()
        return True
