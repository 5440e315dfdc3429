"""Recording in the store that a rank is lost. It cannot do that itself, so a supervisor or a peer does.

Shutdown does not wait for a rank that has *ended* or is *silent*. A silent rank may only be stopped or busy, so it
removes its own mark when it answers a question again. A *dropped* rank is one that some group has gone on without.
If that group was the whole job, a rank that had not gone is *excluded*: shutdown waits for it only until the timeout,
even if it answers.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable

from .records import Departure
from .store import Store, peek

ANY = "lost"
"""This key is set once any rank has been lost."""

JOBS, STARTED = "rankgroup-jobs", "rankgroup-started"
"""In a supervisor's store: the prefixes of its jobs' keys, and a key that is unset while the ranks are in `init`."""

_ENDED, _SILENT = "ended", "silent"


def key_of(rank: int) -> str:
    return f"lost/{rank}"


def post_exit(store: Store, rank: int, cause: str | None) -> None:
    """The rank's process has ended. `cause` continues the words "rank 2", and is None for the exit status 0."""
    if store.check([f"disconnected/{rank}"]) or peek(store, key_of(rank)) == _ENDED:
        return
    own = peek(store, f"left/{rank}")
    # What the rank has said of itself stands, unless it promised calls that it did not live to make.
    if not (own and (json.loads(own)["failure"] or store.check([f"finished/{rank}"]))):
        store.set(f"left/{rank}", json.dumps(Departure(failure=cause, handling=None, finished={})))
    store.add("left", 1)
    store.set(ANY, "1")
    store.set(key_of(rank), _ENDED)


def post_silence(store: Store, rank: int) -> None:
    store.set(ANY, "1")
    store.compare_set(key_of(rank), "", _SILENT)
    store.set(f"question/{rank}", "?")


def post_answer(store: Store, rank: int) -> None:
    """The rank is there after all. Unless it is excluded, it may go on in other groups, and fail later."""
    if store.delete_key(key_of(rank)) and not is_excluded(store, rank):
        store.delete_key(f"dropped/{rank}")


def is_silent(store: Store, rank: int) -> bool:
    return peek(store, key_of(rank)) == _SILENT


def write_off(store: Store, dropped: Collection[int], late: Iterable[int], *, from_whole_job: bool) -> None:
    """A group has gone on without the `dropped` ranks, of which the `late` ones were not known to have gone."""
    store.set(ANY, "1")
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
