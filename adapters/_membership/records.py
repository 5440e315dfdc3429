"""What ranks leave for each other in the store: records, as JSON, and marks on the ranks that are lost.

A `sequence` is the name of a series of calls that match the peers' by their order: a communicator's collectives,
or the messages with one sender, receiver and tag.
"""

import json
from collections.abc import Collection, Iterable
from typing import Literal, TypedDict

from .store import Store, peek


class Failure(TypedDict):
    """Why a communicator is broken. The first one posted is final, so that every member reports the same cause."""

    kind: Literal["timeout", "error"]
    number: int  # of the call that broke it
    ranks: list[int]  # at fault
    message: str
    waiting: list[str]  # the other sequences in which a rank at fault was itself waiting


class Departure(TypedDict):
    """A rank will make no more calls."""

    failure: str | None  # what ended it, if it has failed
    handling: str | None  # an exception that was propagating when it shut down, and may still be caught
    finished: dict[str, int]  # for each sequence, how many calls it will have made in the end


class Activity(TypedDict):
    """A call in progress."""

    title: str
    site: str
    communicator: str  # its name
    sequence: str
    members: list[int]
    number: int
    age: float  # in seconds; not a time, since clocks differ between hosts
    waited: float  # the seconds for which the program has been waiting for it
    blocks: bool  # whether the main thread is waiting for it
    has_met: bool  # whether all members are known to have arrived


class Report(TypedDict):
    """What a rank is doing."""

    calls: list[Activity]
    observed: list[Activity]  # its latest calls that went to a stock backend, and that may or may not have ended
    begun: dict[str, int]  # for each sequence, how many calls it has begun
    joined: list[str]  # the communicators on which nobody waits for it, since it has called Horovod's `join`
    deferred: list[str]  # the sequences of the gradients that its backward has missed, and that `step` will submit
    line: str  # where its main thread is
    has_threads: bool  # of the program's own, which may make a call while the main thread waits


# A lost rank cannot mark itself, so a supervisor or a peer does. Shutdown does not wait for a rank that has *ended* or
# is *silent*. A silent rank may only be stopped or busy, so it removes its own mark when it answers a question again.
# A *dropped* rank is one that some group has gone on without. If that group was the whole job, a rank that had not gone
# is *excluded*: shutdown waits for it only until the timeout, even if it answers.

ANY_LOST = "lost"

JOBS, STARTING = "rankgroup-jobs", "rankgroup-starting"
"""In a supervisor's store: the prefixes of its jobs' keys, and a key that is set while the ranks are in `init`."""

_ENDED, _SILENT = "ended", "silent"


def lost_key(rank: int) -> str:
    return f"lost/{rank}"


def post_exit(store: Store, rank: int, cause: str | None) -> None:
    """The rank's process has ended. `cause` continues the words "rank 2", and is None for the exit status 0."""
    if store.check([f"disconnected/{rank}"]) or peek(store, lost_key(rank)) == _ENDED:
        return
    own = peek(store, f"left/{rank}")
    # What the rank has said of itself stands, unless it promised calls that it did not live to make.
    if not (own and (json.loads(own)["failure"] or store.check([f"finished/{rank}"]))):
        store.set(f"left/{rank}", json.dumps(Departure(failure=cause, handling=None, finished={})))
    store.add("left", 1)
    store.set(ANY_LOST, "1")
    store.set(lost_key(rank), _ENDED)


def post_silence(store: Store, rank: int) -> None:
    store.set(ANY_LOST, "1")
    store.compare_set(lost_key(rank), "", _SILENT)
    store.set(f"question/{rank}", "?")


def post_answer(store: Store, rank: int) -> None:
    """The rank is there after all. Unless it is excluded, it may go on in other groups, and fail later."""
    if store.delete_key(lost_key(rank)) and not is_excluded(store, rank):
        store.delete_key(f"dropped/{rank}")


def is_silent(store: Store, rank: int) -> bool:
    return peek(store, lost_key(rank)) == _SILENT


def write_off(store: Store, dropped: Collection[int], late: Iterable[int], *, from_whole_job: bool) -> None:
    """A group has gone on without the `dropped` ranks, of which the `late` ones were not known to have gone."""
    store.set(ANY_LOST, "1")
    for rank in dropped:
        store.set(f"dropped/{rank}", "1")
    for rank in late:
        if from_whole_job:
            store.set(f"excluded/{rank}", "1")
        post_silence(store, rank)
    if peek(store, "failed") in [*map(str, dropped)]:  # or later errors would be blamed on it
        store.delete_key("failed")


def first_to_fail(store: Store) -> int | None:
    text = peek(store, "failed")
    return None if text is None else int(text)


def is_dropped(store: Store, rank: int) -> bool:
    return store.check([f"dropped/{rank}"])


def is_excluded(store: Store, rank: int) -> bool:
    return store.check([f"excluded/{rank}"])
