"""The records that ranks leave for each other in the store, as JSON.

A `sequence` is the name of a series of calls that match the peers' by their order: a communicator's collectives,
or the messages with one sender, receiver and tag.
"""

from __future__ import annotations

from typing import Literal, TypedDict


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
    blocks: bool  # whether the main thread is waiting for it
    has_met: bool  # whether all members are known to have arrived


class Report(TypedDict):
    """What a rank is doing."""

    calls: list[Activity]
    begun: dict[str, int]  # for each sequence, how many calls it has begun
    joined: list[str]  # the communicators on which nobody waits for it, since it has called Horovod's `join`
    deferred: list[str]  # the sequences of the gradients that its backward has missed, and that `step` will submit
    line: str  # where its main thread is
    has_threads: bool  # of the program's own, which may make a call while the main thread waits
