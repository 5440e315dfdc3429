"""What exists between `hvd.init()` and `hvd.shutdown()`: the registered process sets, and the handles."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..._api import current
from ..._api.job import Job
from ..._communicator.ranks import check_range, read_ranks
from ..._errors import name_the_call
from ..._membership.records import Report
from .coordinator import Coordinator
from .negotiation import JOIN
from .process_sets import ProcessSet, global_process_set
from .requests import Join, Request
from .stall_inspector import Limits
from .submission import Submission

# How often each list of ranks has been registered in a job. All members count alike, so this can name the context.
_registrations: WeakKeyDictionary[Job, Counter[tuple[int, ...]]] = WeakKeyDictionary()


class Handle(NamedTuple):
    submission: Submission
    unpack: Callable[[Any], Any]  # from the request's result to the program's


class Session:
    def __init__(self, job: Job, *, is_dynamic: bool) -> None:
        self.job, self.is_dynamic = job, is_dynamic
        self.handles: dict[int, Handle] = {}
        self._handle_numbers = itertools.count(1)
        self._sets: dict[int, ProcessSet] = {}  # by id
        self._coordinators: dict[int, Coordinator] = {}  # by id, for the sets that hold this rank
        self._freed_ids: deque[int] = deque()
        self._limits = Limits.read(job.settings)
        job.communicators.extend_report = self._extend_report
        global_process_set.ranks = list(job.world)
        self.register(global_process_set)

    def register(self, process_set: ProcessSet) -> bool:
        """False if a set of those ranks is registered already. It does not communicate."""
        ranks = tuple(sorted(read_ranks(process_set, "a process set")))
        check_range(ranks, self.job.size)
        if any(each.ranks == list(ranks) for each in self._sets.values()):
            return False
        id = self._freed_ids.popleft() if self._freed_ids else len(self._sets)
        if self.job.rank in ranks:
            counts = _registrations.setdefault(self.job, Counter())
            counts[ranks] += 1
            self._coordinators[id] = Coordinator(self.job, ranks, f"horovod{counts[ranks]}", self._limits)
        process_set.process_set_id, process_set.ranks, self._sets[id] = id, list(ranks), process_set
        return True

    def remove(self, process_set: ProcessSet) -> bool:
        id = process_set.process_set_id
        if not id or id not in self._sets:
            return False
        if coordinator := self._coordinators.pop(id, None):
            coordinator.close(frees=True)
        self._sets.pop(id).process_set_id = process_set.process_set_id = None
        self._freed_ids.append(id)
        return True

    def close(self) -> None:
        self.job.communicators.extend_report = None
        for coordinator in self._coordinators.values():
            coordinator.close(frees=not current.is_last_user("horovod"))
        for process_set in self._sets.values():
            process_set.process_set_id = 0 if process_set is global_process_set else None

    def coordinator_of(self, process_set: ProcessSet) -> Coordinator:
        if not isinstance(process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet of this module, got {type(process_set).__name__}")
        if process_set.process_set_id not in self._sets:
            raise ValueError(f"{process_set} is not registered. Pass it to hvd.init or hvd.add_process_set first")
        if process_set.process_set_id not in self._coordinators:
            raise ValueError(f"rank {self.job.rank} is not in the process set {process_set.ranks}")
        return self._coordinators[process_set.process_set_id]

    def new_handle(self, submission: Submission, unpack: Callable[[Any], Any]) -> int:
        number = next(self._handle_numbers)
        self.handles[number] = Handle(submission.start(), unpack)
        return number

    def join(self) -> int:
        coordinator = self._coordinators[0]
        turn = self.job.communicators.status.take_number("join")
        last_rank: int = coordinator.submit(JOIN, Join(turn)).wait()
        coordinator.restart_numbering()
        return last_rank

    def _extend_report(self, report: Report) -> None:
        for coordinator in self._coordinators.copy().values():
            coordinator.extend_report(report)


_latest: Session | None = None


def replace(session: Session | None) -> None:
    global _latest
    _latest = session


def latest() -> Session | None:
    """The session, even if `rankgroup.shutdown()` has ended its job."""
    return _latest


def running() -> Session | None:
    return _latest if _latest and _latest.job is current.joined() else None


def require() -> Session:
    if (session := running()) is None:
        raise ValueError("Horovod has not been initialized. Call hvd.init() on every rank first.")
    return session


def submit(
    kind: str, name: str | None, process_set: ProcessSet, build: Callable[[tuple[int, ...]], Request]
) -> Submission:
    """`build` gets the ranks of the process set, and raises for bad arguments."""
    session = require()
    try:
        coordinator = session.coordinator_of(process_set)
        return coordinator.submit(_key(kind, name) if name else None, build(coordinator.group.ranks))
    except Exception as error:
        name_the_call(error, f"hvd.{kind}")
        raise


def defer(kind: str, names: Iterable[str], process_set: ProcessSet) -> None:
    """Let peers that ask know that this rank will submit these operations only later."""
    require().coordinator_of(process_set).deferred.update(_key(kind, name) for name in names)


def _key(kind: str, name: str) -> str:
    return f'{kind} "{name}"'
