"""What `rankgroup status` asks a rank, and what the rank answers. The command imports this without torch."""

import json
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from .._membership.records import Departure, Report
from .trace_files import Trace

TICK = 0.01
"""A rank's history tells its state at every multiple of this many seconds since the epoch."""

WINDOW = 1000
"""The ticks that a verdict is about. Of earlier ones, a rank keeps only some."""


class Place(msgspec.Struct, frozen=True, array_like=True):
    file: str
    line: int
    source: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "the end of its program"


class Span(msgspec.Struct, array_like=True):
    """The program was blocked in a call: waiting for the members from `began`, and transferring from `met`."""

    sequence: str
    began: int
    met: int
    ended: int  # the first tick after it


class Progress(msgspec.Struct, array_like=True):
    """A sequence's calls on a stock backend, of which only the starts can be seen. The keys are ticks."""

    made: dict[int, int] = {}  # how many had been made by then
    awaited: dict[int, tuple[int, int]] = {}  # the number of one that the program has waited for, and its `Total.id`


class Total(msgspec.Struct, array_like=True):
    """One operation at one line."""

    id: int
    operation: str
    place: Place
    calls: int = 0
    seconds: float = 0.0
    nbytes: int = 0


class History(msgspec.Struct):
    first: int
    last: int
    stride: int  # before the window, only the multiples of this are kept, and the ticks that follow them
    members: dict[str, list[int]]  # by sequence
    spans: list[Span]
    progress: dict[str, Progress]  # by sequence
    totals: list[Total]


class PastCall(msgspec.Struct, array_like=True):
    operation: str
    members: list[int]
    place: Place
    age: float  # the seconds since it has ended


class Sample(msgspec.Struct, array_like=True):
    """How often the program has been found somewhere."""

    place: Place  # in the user's own code
    inner: Place  # the same, or in a library that it has called, such as a trainer
    count: int


class Stack(msgspec.Struct, frozen=True, array_like=True):
    thread: str
    frames: tuple[tuple[str, Place], ...]  # each with its function, the innermost last


class Snapshot(msgspec.Struct):
    rank: int
    host: str
    pid: int
    command: str
    has_finished: bool
    report: Report
    history: History
    place: Place  # where the program is
    past_calls: list[PastCall] = []  # the latest first
    samples: list[Sample] = []
    stacks: list[Stack] = []
    starved: float = 0.0  # the share of the time in which the program was ready to run, and had no core
    neighbours: dict[int, tuple[int, bool]] = {}  # the other ranks of its host: the pid, and whether it is stopped
    changes: list[str] = []  # the latest, of an elastic job's members
    skew: int = 0  # the ticks by which its host's clock is ahead of that of the rank that has relayed it


class Question(msgspec.Struct):
    kind: Literal["snapshot", "trace"]
    seconds: float = 0.0  # for which to sample the program's line first
    stacks: bool = False
    is_whole_job: bool = False  # whether the totals are those of the whole job, or of the window
    relay: list[int] = []  # the ranks to pass it on to, through the store
    patience: float = 0.0  # the seconds to wait for those


class Answer(msgspec.Struct):
    snapshots: list[Snapshot] = []
    traces: list[Trace] = []
    departures: dict[int, Departure] = {}
    unreached: list[int] = []  # the ranks that it could not be passed on to


def as_json(message: Question | Answer) -> str:
    return json.dumps(msgspec.to_builtins(message))  # msgspec's own encoder refuses a file name that is not UTF-8


def read_answer(text: str | bytes) -> Answer:
    return msgspec.convert(json.loads(text), Answer, str_keys=True)


class Address(NamedTuple):
    """A rank's abstract Unix socket. It is no file, so `kill -9` leaves nothing behind."""

    job: str
    size: int
    rank: int
    pid: int

    @property
    def name(self) -> str:
        return f"\0rankgroup-status-{os.geteuid()}-{self.job}-{self.size}-{self.rank}-{self.pid}"


def find_addresses() -> list[Address]:
    """Those of this user's ranks in this network namespace."""
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    found = re.findall(rf"@rankgroup-status-{os.geteuid()}-(\w+)-(\d{{1,7}})-(\d{{1,7}})-(\d+)$", sockets, re.MULTILINE)
    return sorted({Address(job, int(size), int(rank), int(pid)) for job, size, rank, pid in found})
