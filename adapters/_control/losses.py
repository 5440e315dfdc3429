"""Recording in the store that a rank is lost. It cannot do that itself, so a supervisor or a peer does.

A lost rank has either ended without shutting down, or is silent. Shutdown waits for neither. A silent rank may only be
stopped or busy, so it removes its own mark when it answers a question again.
"""

from __future__ import annotations

import json

from .records import Departure
from .store import Store, peek

ANY = "lost"
"""This key is set once any rank has been lost."""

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


def is_silent(store: Store, rank: int) -> bool:
    return peek(store, key_of(rank)) == _SILENT
