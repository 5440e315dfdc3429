"""What rankgroup keeps for a `ProcessGroup` whose calls it takes."""

import operator
from collections.abc import Sequence

import torch.distributed as dist

from ..._api import settings
from ..._api.job import Job
from ..._communicator.history import History
from ..._communicator.ranks import resolve
from ...torch import private
from .any_source import AnySource
from .callbacks import CallbackQueue
from .request import Request
from .work import Work


class ServedGroup:
    """It does not refer to the `ProcessGroup`, so that it goes when that does."""

    def __init__(self, job: Job, group: dist.ProcessGroup, ranks: Sequence[int], label: str, context: str) -> None:
        """`ranks` are world ranks, in the group's order, and `label` tells the group from others of those ranks.

        Its collectives match those with the same `context`.
        """
        self.job = job
        self.ranks = tuple(map(operator.index, ranks))  # they may be NumPy's
        self.context = context
        self.resolved = resolve(self.ranks, context, job.rank)
        self.name = f"{job.settings.name(self.resolved.id.members)}-{label}"  # also the context of its messages

        self._timeouts = private.timeouts_of(group)
        self.stock_devices = frozenset(self._timeouts)
        self.observed_devices = self.stock_devices if job.settings.observes else self.stock_devices - {"cpu"}
        # For each type of device, the type that stands for its backend. Each backend has its own order of calls.
        self.backend_of = {
            each: "cpu" if private.shares_the_cpus_backend(group, each) else each for each in self._timeouts
        }
        self.own_timeout = 0.0  # from `set_timeout`, if no backend keeps it
        self.barrier_awaits_gpu = False
        self.is_destroyed = False

        self.histories: dict[str, History] = {}  # by backend
        self.callbacks = CallbackQueue()
        self.any_sources: dict[int, AnySource] = {}  # by tag
        self.coalesced: list[Work] | None = None  # the calls since `_start_coalescing`

    def context_on(self, backend: str) -> str:
        return self.context if backend == "cpu" else f"{self.context}-on-{backend}"

    def timeout(self, request: Request, device: str) -> float:
        return request.timeout or self.own_timeout or self.default_timeout(device)

    def default_timeout(self, device: str) -> float:
        if "timeout" in settings.overrides or not self._timeouts:
            return self.job.settings.timeout
        read = self._timeouts.get(device) or next(iter(self._timeouts.values()))
        return read().total_seconds() or self.job.settings.timeout

    def mark_destroyed(self) -> None:
        self.is_destroyed = True
        for each in self.any_sources.values():
            each.start_clocks()
        self._timeouts, self.any_sources = {}, {}  # Gloo's options keep its listener and its thread
