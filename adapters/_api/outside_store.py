"""A store that does not die with rank 0: the supervisor's, or the one given to `init`.

It may serve several jobs in turn, so each keeps its keys under a random prefix.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .._membership import losses
from .._membership.launcher import Launch, is_supervised
from .._membership.store import StoreConnector
from ..torch import bootstrap, store
from .settings import Settings


class OutsideStore:
    def __init__(self, connect: Callable[[], store.Client], *, has_supervisor: bool) -> None:
        self._connect, self.has_supervisor = connect, has_supervisor

    @classmethod
    def find(cls, launch: Launch, settings: Settings) -> OutsideStore | None:
        if is_supervised(launch):
            host, port, _ = bootstrap.supervisors_address()
            return cls(partial(store.connect, host, port, settings.timeout), has_supervisor=True)
        if (
            settings.manual
            and settings.started_by == "rankgroup"
            and isinstance(settings.manual.address, store.TorchStore)
        ):
            return cls(partial(store.connect_like, settings.manual.address), has_supervisor=False)
        return None

    def connector(self, identity: str, rank: int) -> StoreConnector[store.Client]:
        prefix = f"rankgroup-{identity}"
        if self.has_supervisor and rank == 0:
            self._connect().append(losses.JOBS, f" {prefix}")
        return StoreConnector(lambda: store.under(prefix, self._connect()))

    def announce_starting(self) -> None:
        if self.has_supervisor:
            self._connect().delete_key(losses.STARTED)

    def announce_started(self) -> None:
        if self.has_supervisor:
            self._connect().set(losses.STARTED, "1")
