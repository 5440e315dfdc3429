"""What `Group.recover` does."""

from __future__ import annotations

import contextlib

from .._collectives.barrier import Barrier
from .._communicator.recovery import Recovery
from .._errors import ExcludedError, GroupBrokenError, NotInitializedError, PeerFailedError, PeerTimeoutError
from .._transport.backend import Members
from .._waiting import Timeout, to_seconds
from . import current
from .job import Job

# A survivor may first wait a few seconds for its own pending calls to end.
_LEAST_SECONDS_TO_CONNECT = 5.0


def recover(job: Job, ranks: tuple[int, ...], timeout: Timeout | None) -> Members:
    members = job.resolve_as_member(ranks, "Group.recover")
    seconds = job.settings.timeout if timeout is None else to_seconds(timeout)
    if job is not current.joined() and len(members) > 1:
        raise NotInitializedError("Group.recover needs the job's own store. Call rankgroup.init() on every rank first.")
    if job.communicators.is_in_a_call():
        raise RuntimeError("Group.recover was called in the middle of another call, as by a signal handler")
    if job.recovering and job.recovering != members:  # it was interrupted, and its decision may concern this group too
        with contextlib.suppress(ExcludedError):
            _agree(job, job.recovering, seconds)
    survivors = _agree(job, members, seconds)
    call = job.new_call("recover", job.resolve(survivors), max(seconds, _LEAST_SECONDS_TO_CONNECT))
    # If another rank is lost just now, this may still succeed on some members. So that all return the same group,
    # the error is left to its next call.
    with contextlib.suppress(GroupBrokenError, PeerFailedError, PeerTimeoutError):
        job.communicators.queue_for(call).run(call, Barrier())
    return survivors


def _agree(job: Job, members: Members, seconds: float) -> Members:
    job.recovering = members
    survivors = Recovery(job.communicators, members, seconds).run()
    job.recovered.add(survivors)
    job.recovering = None
    return survivors
