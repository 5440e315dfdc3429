"""A store that does not die with rank 0: the supervisor's, or the one given to `init`.

It may serve several jobs in turn, so each keeps its keys under a random prefix.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from .._control.store import StoreConnector
from .._environment.launcher import SUPERVISOR, Launch, is_supervised
from ..torch import store
from .settings import Settings

PREFIX_KEY = "rankgroup-job"
"""Where the supervisor finds the prefix of the job's keys. It is unset while the ranks are in `init`."""


class OutsideStore:
    def __init__(self, connect: Callable[[], store.Client], *, has_supervisor: bool) -> None:
        self._connect, self.has_supervisor = connect, has_supervisor
        self._prefix = ""

    @classmethod
    def find(cls, launch: Launch, settings: Settings) -> OutsideStore | None:
        if is_supervised(launch):
            host, port = os.environ[SUPERVISOR].split()
            return cls(partial(store.connect, host, int(port), settings.timeout), has_supervisor=True)
        if settings.manual and not settings.serves_torch and isinstance(settings.manual.address, store.TorchStore):
            return cls(partial(store.connect_like, settings.manual.address), has_supervisor=False)
        return None

    def connector(self, identity: str) -> StoreConnector[store.Client]:
        self._prefix = f"rankgroup-{identity}"
        return StoreConnector(lambda: store.under(self._prefix, self._connect()))

    def announce_starting(self) -> None:
        if self.has_supervisor:
            self._connect().delete_key(PREFIX_KEY)

    def announce_started(self) -> None:
        if self.has_supervisor:
            self._connect().set(PREFIX_KEY, self._prefix)
