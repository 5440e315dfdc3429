"""This rank's part of the control plane, from start to stop."""

from collections.abc import Callable

from .._transport.backend import Backend, Members
from .agent import Agent
from .creator import Creator, OrderedCreator
from .records import Report
from .status_store import StatusStore
from .store import StoreClient

_SECONDS_TO_DISCONNECT = 30.0
_SECONDS_TO_READ = 1.0  # for the peers, before a failing rank 0 exits and takes the store with it


class ControlPlane:
    def __init__(
        self, backend: Backend, client: StoreClient, report: Callable[[], Report], dump_trace: Callable[[], None]
    ) -> None:
        self.backend = backend
        self.rank = backend.rank
        self.client = client
        self.agent = Agent(client, backend.rank, report, dump_trace)
        self.status = StatusStore(client, self.agent, backend.rank, backend.size)
        self._creator = OrderedCreator(backend, client) if backend.creates_in_order else Creator(backend)
        self._fallback = Creator(backend.fallback) if backend.fallback else None
        self.is_disconnected = False

    def creator_for(self, members: Members, *, is_pair: bool) -> Creator:
        fixed = self.backend.fixed_groups
        if self._fallback and (is_pair or (fixed is not None and members not in fixed)):
            return self._fallback
        return self._creator

    def close_connections(self, *, broken: bool) -> None:
        """Close the connections while the peers go on, as torch's groups do. No call may be running."""
        if not self.is_disconnected:
            self.is_disconnected = True
            self._creator.close_all(broken=broken)
            self.status.post_finished()

    def close(self, timeout: float, *, is_idle: bool, linger: float | None) -> None:
        """Wait for the peers, and release everything.

        `is_idle` means that no call is running. A rank that is failing waits only for `linger` seconds.
        """
        waits = not self.is_disconnected or self.status.hosts_store_in_use()
        together = False
        try:
            together = waits and self.status.await_peers(timeout, linger)
        finally:
            self.agent.stop()
            for creator in filter(None, (self._creator, self._fallback)):
                if creator.stop() and is_idle and (together or not creator.backend.creates_on_all_ranks):
                    creator.close_all(broken=self.status.may_have_abandoned_calls(together))
            self.status.disconnect(_SECONDS_TO_DISCONNECT if together else _SECONDS_TO_READ if waits else 0.0)
            self.client.stop()
            self.backend.close()
