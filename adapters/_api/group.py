"""`Group`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

from .._collectives.barrier import Barrier, Free
from .._communicator.ranks import read_group, remember
from .._communicator.recovery import Recovery
from .._errors import (
    ExcludedError,
    GroupBrokenError,
    InvalidGroupError,
    NotInitializedError,
    PeerFailedError,
    PeerTimeoutError,
)
from .._transport.backend import Members
from .._waiting import Timeout, to_seconds
from . import current
from .job import Job
from .settings import Settings

GroupLike: TypeAlias = Any
"""None for the world, a `Group`, integers in any iterable, or a torch, Horovod or MPI group."""

# A survivor may first wait a few seconds for its own pending calls to end.
_LEAST_SECONDS_TO_CONNECT = 5.0


class Group:
    """An ordered list of world ranks. Making one communicates nothing, and works on any rank, before `init`.

    It is a value: equal lists are equal, hash alike and pickle. The backend's group behind it is created at
    first use, by the members alone, and is shared by all groups with the same members.
    """

    __slots__ = ("_ranks",)

    def __init__(self, ranks: GroupLike) -> None:
        job = current.job() if ranks is None else current.established()
        found = ranks_of(ranks, job) if job else read_group(ranks, None)
        if found is None:
            raise InvalidGroupError("this rank is not a member of that native group, so it cannot know its ranks")
        self._ranks: tuple[int, ...] = found

    @classmethod
    def world(cls) -> Group:
        """Every rank, in order."""
        return cls(None)

    @classmethod
    def local(cls) -> Group:
        """The ranks on this process's host, in order of local rank."""
        return cls(current.job().topology.local("Group.local()"))

    @classmethod
    def cross(cls) -> Group:
        """The ranks with this process's local rank: one from each host that has it, in ascending order."""
        return cls(current.job().topology.cross("Group.cross()"))

    @property
    def ranks(self) -> tuple[int, ...]:
        """The world ranks. A rank's position here is its rank in the group."""
        return self._ranks

    @property
    def size(self) -> int:
        return len(self._ranks)

    @property
    def rank(self) -> int | None:
        """This process's position in the group, or None if it is not a member."""
        world_rank = current.job().rank
        return self._ranks.index(world_rank) if world_rank in self._ranks else None

    @property
    def is_member(self) -> bool:
        return self.rank is not None

    @property
    def name(self) -> str:
        """Depends only on the members' ordered ids (`job_ranks`): not on the process, backend or run."""
        job = current.joined()
        return (job.settings if job else Settings()).name(self._ranks)

    @property
    def native(self) -> Any:
        """The backend's own `ProcessGroup`, `ProcessSet` or `Comm`, numbered in ascending order of rank.

        It is None on the single backend. If the group does not exist yet, reading this creates it, and so waits for
        the other members. On a non-member it raises `InvalidGroupError`.
        """
        job = current.job()
        members = job.resolve_as_member(self._ranks, "Group.native")
        if job.backend.name == "single":
            return None
        if job.backend.fixed_groups is not None:
            job.require_declared(members)
        native = job.ensure_group(members, "native", for_native=True)
        remember(native)
        return native

    def free(self) -> None:
        """Release what was created for these members, once pending calls are done. Every member calls it.

        Using the group again creates it afresh. It does nothing on a non-member, and for the world, a static
        group, or one that has not been used.
        """
        job = current.job()
        members = job.resolve(self._ranks).id.members
        if job.rank in members and members != job.world and not job.is_static(members):
            call = job.new_call("free", job.resolve(members))
            job.communicators.queue_for(call).run(call, Free())
            job.process_groups.drop(members)

    def recover(self, timeout: Timeout | None = None) -> Group:
        """After an error, go on with the members that are still there. Every member that can calls it.

        All that return get the same group: those that called in time, in this group's order. If all did, it equals
        this one, which works again. Pending calls on this group raise. The failed call may have completed on some
        members, so agree on your state again, as by `broadcast_`. Broken pairs of survivors can also send again.

        Args:
            timeout: How long to wait for a member that is not known to have gone. By default, that of `init`.

        Raises:
            ExcludedError: The others have already gone on without this rank.
            GroupBrokenError: This rank cannot reach the job's store.
        """
        job = current.job()
        members = job.resolve_as_member(self._ranks, "Group.recover")
        seconds = job.settings.timeout if timeout is None else to_seconds(timeout)
        if job is not current.joined() and len(members) > 1:
            raise NotInitializedError(
                "Group.recover needs the job's own store. Call rankgroup.init() on every rank first."
            )
        if job.communicators.is_in_a_call():
            raise RuntimeError("Group.recover was called in the middle of another call, as by a signal handler")
        # The decision of a recovery that was interrupted may concern this group too.
        if job.recovering and job.recovering != members:
            with contextlib.suppress(ExcludedError):
                _agree(job, job.recovering, seconds)
        survivors = _agree(job, members, seconds)
        call = job.new_call("recover", job.resolve(survivors), max(seconds, _LEAST_SECONDS_TO_CONNECT))
        # If another rank is lost just now, this may still succeed on some members. So that all return the same group,
        # the error is left to its next call.
        with contextlib.suppress(GroupBrokenError, PeerFailedError, PeerTimeoutError):
            job.communicators.queue_for(call).run(call, Barrier())
        return Group([rank for rank in self._ranks if rank in survivors])

    def __iter__(self) -> Iterator[int]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def __eq__(self, other: object) -> bool:
        return self._ranks == other._ranks if isinstance(other, Group) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._ranks)

    def __reduce__(self) -> tuple[type[Group], tuple[tuple[int, ...]]]:
        return type(self), (self._ranks,)

    def __repr__(self) -> str:
        return f"Group({list(self._ranks)})"


def ranks_of(group: GroupLike, job: Job) -> tuple[int, ...] | None:
    """The world ranks; None for a native group that says only that this rank is not a member."""
    if group is None:
        return job.world
    return group.ranks if isinstance(group, Group) else read_group(group, (job.rank, job.size))


def _agree(job: Job, members: Members, seconds: float) -> Members:
    job.recovering = members
    survivors = Recovery(job.communicators, members, seconds).run()
    job.recovered.add(survivors)
    job.recovering = None
    return survivors
