"""`rankgroup run --report`: each rank leaves its snapshot in the store, and the last to end prints the summary."""

import contextlib
import sys
from functools import partial

from .._api.job import Job
from .._communicator.snapshot import Question, as_json, find_addresses, read_answer
from .._errors import summarize
from .._membership import records
from .._membership.records import Departure
from .._membership.store import Store, peek
from . import status_view
from .status_asking import Answers, start_asking
from .status_verdict import Status

_QUESTION = Question("snapshot", is_whole_job=True)
_SECONDS_FOR_THE_STORE = 10.0


def report_at_end(job: Job) -> None:
    if job.status_server:
        job.status_server.keep_sampling()
        job.communicators.on_leaving = partial(_leave, job)


def _leave(job: Job, failure: BaseException | None) -> None:
    """The launcher kills the other ranks once one has failed, so that one asks them for theirs."""
    assert job.status_server
    failure = None if isinstance(failure, SystemExit) and not failure.code else failure
    own = job.status_server.answer(_QUESTION)
    own.snapshots[0].has_finished = failure is None

    if failure is not None:
        own.departures[job.rank] = Departure(failure=f"raised {summarize(failure)}", handling=None, finished={})

    def post(store: Store) -> list[str]:
        store.set(f"report/{job.rank}", as_json(own))
        is_last = store.add("report/count", 1) == job.size or (store.check([records.ANY_LOST]) and have_all(store))
        if not (is_last or failure) or store.add("report/printed", 1) > 1:
            return []
        return [text for rank in job.world if (text := peek(store, f"report/{rank}"))]

    def have_all(store: Store) -> bool:
        return all(store.check([f"report/{rank}"]) or store.check([records.lost_key(rank)]) for rank in job.world)

    if not (posted := job.store.attempt(post, _SECONDS_FOR_THE_STORE)):
        return
    addresses = [each for each in find_addresses() if each.job == job.identity] if failure else []
    answers = next(iter(start_asking(addresses, _QUESTION)()), Answers(job.identity, job.size))
    for text in posted:
        answers.add(read_answer(text))
    answers.departures |= job.communicators.status.departures({*job.world} - answers.snapshots.keys())
    with contextlib.suppress(OSError, ValueError):  # stderr may be closed
        status_view.show(status_view.summary(Status(answers, is_whole_job=True), sys.stderr), sys.stderr)
