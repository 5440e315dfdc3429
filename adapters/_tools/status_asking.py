"""Asking a running job's ranks. Those of this host answer on their sockets, and one of them asks the rest."""

import contextlib
import itertools
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec

from .. import _process, _thread_pool
from .._communicator.snapshot import Address, Answer, Question, Snapshot, as_json, read_answer
from .._communicator.trace_files import Trace
from .._membership.records import Departure
from .._waiting import Deadline

SECONDS_TO_ANSWER = 1.8
"""With the command's own start and the analysis, this must stay under 3."""

_SECONDS_TO_RELAY = 0.2
_SECONDS_FOR_EACH_RELAYED_TRACE = 0.02


@dataclass
class Answers:
    """What is known of one job."""

    id: str
    size: int
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    traces: dict[int, Trace] = field(default_factory=dict)
    departures: dict[int, Departure] = field(default_factory=dict)
    unreached: set[int] = field(default_factory=set)
    processes: dict[int, tuple[str, int, bool]] = field(default_factory=dict)  # host, pid and whether it is stopped

    def add(self, answer: Answer) -> None:
        self.traces |= {trace["rank"]: trace for trace in answer.traces}
        self.departures |= answer.departures
        self.unreached.update(answer.unreached)
        for snapshot in answer.snapshots:
            self.snapshots[snapshot.rank] = snapshot
            self.processes |= {rank: (snapshot.host, *process) for rank, process in snapshot.neighbours.items()}


def start_asking(addresses: Iterable[Address], question: Question) -> Callable[[], list[Answers]]:
    """The result waits for the answers. A job that has just ended, or is another user's, is left out."""
    asked = [_Asking([*ranks], question) for _, ranks in itertools.groupby(sorted(addresses), lambda each: each[:2])]
    return lambda: [answers for each in asked if (answers := each.finish()).processes]


class _Asking:
    def __init__(self, addresses: Sequence[Address], question: Question) -> None:
        self._answers = Answers(addresses[0].job, addresses[0].size)
        self._others = sorted({*range(self._answers.size)} - {each.rank for each in addresses})
        self._question, self._sampling = question, Deadline(question.seconds)
        more = _SECONDS_FOR_EACH_RELAYED_TRACE * len(self._others) if question.kind == "trace" else 0.0
        self._deadline = Deadline(SECONDS_TO_ANSWER + more)
        self._greetings = itertools.count()
        self._pids: dict[int, int] = {}
        self._futures = {each.rank: _thread_pool.submit(partial(self._ask, each)) for each in addresses}

    def finish(self) -> Answers:
        answers, host = self._answers, socket.gethostname()
        for answer in filter(None, (future.result() for future in self._futures.values())):
            answers.add(answer)
        if not (answers.snapshots or answers.traces):
            answers.unreached.update(self._others)
        answers.processes |= {rank: (host, pid, False) for rank, pid in self._pids.items()}
        for rank in self._pids.keys() - answers.snapshots.keys():
            answers.processes[rank] = host, self._pids[rank], _process.is_stopped(self._pids[rank])
        return answers

    def _ask(self, address: Address) -> Answer | None:
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                return self._converse(connection, address)
            except (TimeoutError, BlockingIOError):  # the latter once a stopped rank's backlog is full
                self._pids.setdefault(address.rank, address.pid)
            except ValueError as error:
                raise OSError(f"job {address.job} runs another version of rankgroup ({error})") from None
            except OSError:  # it has ended meanwhile
                self._pids.pop(address.rank, None)
                self._answers.departures.setdefault(address.rank, Departure(failure=None, handling=None, finished={}))
        return None

    def _converse(self, connection: socket.socket, address: Address) -> Answer:
        connection.settimeout(SECONDS_TO_ANSWER)
        connection.connect(address.name)
        if not (peer := _process.peer_of(connection)).is_same_user:
            raise PermissionError
        self._pids[address.rank] = peer.pid or address.pid
        if peer.pid and _process.is_stopped(peer.pid):
            raise TimeoutError
        with contextlib.closing(connection.makefile("rb")) as stream:
            stream.readline()
            relay = self._others if next(self._greetings) == 0 else []
            patience = self._deadline.remaining - _SECONDS_TO_RELAY
            question = msgspec.structs.replace(
                self._question, seconds=self._sampling.remaining, relay=relay, patience=patience
            )
            connection.settimeout(max(self._deadline.remaining, _SECONDS_TO_RELAY))
            connection.sendall(f"{as_json(question)}\n".encode())
            if not (line := stream.readline()).endswith(b"\n"):
                raise ConnectionResetError
            return read_answer(line)
