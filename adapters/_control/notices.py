"""The records that ranks leave for each other."""

from __future__ import annotations

from typing import Literal, TypedDict


class Verdict(TypedDict):
    """Why a group is broken. The first one posted stands, so every member tells the same story."""

    kind: Literal["timeout", "failure"]
    number: int  # of the call that broke it
    ranks: list[int]  # at fault
    message: str
    waiting: list[str]  # the other lanes on which a rank at fault was itself waiting


class Departure(TypedDict):
    """A rank will make no more calls."""

    failure: str | None
    handling: str | None  # the exception that was passing when it shut down, if that may yet be caught
    finished: dict[str, int]  # by name, how many calls it will have made on each lane that it has


class Activity(TypedDict):
    """A call in progress."""

    title: str
    site: str
    lane: str
    members: list[int]
    number: int
    age: float  # in seconds, since clocks differ between hosts
    blocks: bool  # whether the main thread can do nothing else until it ends


class Report(TypedDict):
    """What a rank is doing."""

    calls: list[Activity]
    begun: dict[str, int]  # how many calls it has begun, by lane name
    line: str  # where its main thread is
