"""Process sets, and the session that holds the registered ones between `hvd.init()` and `hvd.shutdown()`."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ..._api import current
from ..._api.job import Job
from ..._arguments import as_integer
from ..._communicator.ranks import check_range, read_group, read_ranks
from ..._errors import InvalidGroupError
from ..._membership.elastic_protocol import Member
from ..._membership.records import Report
from .coordinator import Coordinator

# How often each list of ranks has been registered in a job. All members count alike, so this can name the context.
_registrations: WeakKeyDictionary[Job, Counter[tuple[int, ...]]] = WeakKeyDictionary()


class ProcessSet:
    """Some ranks, from a list or an mpi4py communicator. Pass it to `init` or `add_process_set` before using it.

    It iterates over its ranks, so rankgroup's own functions accept it as a group.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if is_mpi_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        numbers = [*map(as_integer, ranks_or_comm)] if isinstance(ranks_or_comm, Iterable) else [None]
        if None in numbers:
            raise ValueError(f"ProcessSet takes a list of ranks or an mpi4py communicator, got {ranks_or_comm!r}")
        self.ranks = sorted(number for number in numbers if number is not None)

    def size(self) -> int | None:
        """The number of ranks, or None if the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This process's position among the sorted ranks, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        rank = current.job().rank
        if self.ranks is None or rank not in self.ranks:
            raise ValueError(f"rank {rank} is not in the process set {self.ranks}; check included() first")
        return self.ranks.index(rank)

    def included(self) -> bool | None:
        """Whether this process is a member, or None if the ranks are not known yet."""
        return None if self.ranks is None else current.job().rank in self.ranks

    def __iter__(self) -> Iterator[int]:
        ranks = self.ranks if self.mpi_comm is None else read_group(self.mpi_comm, None)
        if not ranks:
            raise InvalidGroupError("the ranks of this ProcessSet are not known; has hvd.init() been called?")
        return iter(ranks)

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm={self.mpi_comm})"


def is_mpi_communicator(candidate: object) -> bool:
    return hasattr(candidate, "Get_group")


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


class Session:
    def __init__(self, job: Job, *, is_dynamic: bool) -> None:
        self.job, self.is_dynamic = job, is_dynamic
        self.rank, self.size = job.rank, job.size
        # An elastic job's newcomer is alone at first, but sets itself up as the rank that it is going to be.
        if (member := Member.own()) and member.expected and job.settings.started_by != "elastic":
            self.rank, self.size = member.expected
        self.handles: dict[int, tuple[Any, Any]] = {}  # an operation, and the function that unpacks its results
        self.handle_numbers = itertools.count(1)
        self.timeline: Path | None = None  # the file, while rank 0 records one
        self._sets: dict[int, ProcessSet] = {}  # by id
        self._coordinators: dict[int, Coordinator] = {}  # by id, for the sets that hold this rank
        self._freed_ids: deque[int] = deque()
        global_process_set.ranks = list(job.world)
        self.register(global_process_set)
        job.communicators.extend_report = self._extend_report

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
            self._coordinators[id] = Coordinator(self.job, ranks, f"horovod{counts[ranks]}")
        process_set.process_set_id, process_set.ranks = id, list(ranks)
        self._sets[id] = process_set
        return True

    def registered(self) -> list[ProcessSet]:
        return [*self._sets.values()]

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

    def _extend_report(self, report: Report) -> None:
        for coordinator in self._coordinators.copy().values():
            coordinator.extend_report(report)


latest: Session | None = None  # even if `rankgroup.shutdown()` has ended its job


def running() -> Session | None:
    return latest if latest and latest.job is current.joined() else None


def require() -> Session:
    if (session := running()) is None:
        raise ValueError("Horovod has not been initialized. Call hvd.init() on every rank first.")
    return session
