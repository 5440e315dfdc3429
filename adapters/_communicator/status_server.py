"""Answering `rankgroup status`. A thread sleeps in `accept` until a process of the same user asks."""

import contextlib
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping
from functools import partial

import msgspec

from .. import _process, _thread_pool
from .._errors import log
from .._future import Future
from .._membership.surveys import Surveys
from .._waiting import Deadline
from . import sampler
from .registry import Communicators
from .snapshot import TICK, Address, Answer, PastCall, Question, Snapshot, as_json, read_answer
from .trace_files import STOCK

_SECONDS_FOR_THE_CLIENT = 10.0
_LONGEST_QUESTION = 1 << 24
_CALLS_SEARCHED = 200


class StatusServer:
    def __init__(self, communicators: Communicators, address: Address, neighbours: Mapping[int, int]) -> None:
        """`neighbours` has the pids of the other ranks of this host."""
        self._communicators, self._address, self._neighbours = communicators, address, neighbours
        self._control, self._recorder = communicators.control, communicators.recorder
        self._sampler = sampler.Sampler(self._recorder.statistics)
        self.changes: list[str] = []  # see `Snapshot`
        self._surveys: Surveys | None = None
        self._stopping = threading.Event()
        self._listener: socket.socket | None = None
        self._thread: Future[None] | None = None

    def start(self, *, spans_hosts: bool) -> None:
        """Ranks on other hosts are asked through the store. Within one host, other users could reach that."""
        if spans_hosts:
            self._surveys = Surveys(self._control.client, self._address.rank, self._answer_peer)
            self._control.agent.on_question = self._surveys.answer_new
        try:
            self._listener = listener = socket.socket(socket.AF_UNIX)
            _process.close_in_children(listener)
            listener.bind(self._address.name)
            listener.listen(socket.SOMAXCONN)  # a stopped rank accepts nothing, and is still to be found
            self._thread = _thread_pool.submit(partial(self._accept, listener), long_lived=True)
        except (OSError, RuntimeError) as error:  # the job can do without
            log.warning("rankgroup: rank %d cannot be asked for its status: %s", self._address.rank, error)

    def keep_sampling(self) -> None:
        with contextlib.suppress(RuntimeError):  # no thread can start
            _thread_pool.submit(partial(self._sampler.sample, math.inf, self._stopping), long_lived=True)

    def stop(self) -> None:
        self._stopping.set()
        self._control.agent.on_question = None
        if self._listener:
            with self._listener, contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # which ends `accept`
                if self._thread:
                    self._thread.wait(_thread_pool.JOIN_SECONDS)

    def answer(self, question: Question) -> Answer:
        """This rank's own part."""
        if question.kind == "trace":
            return Answer(traces=[self._recorder.trace()])
        starved = self._sampler.sample(question.seconds, self._stopping)
        report = self._communicators.report()
        neighbours = self._neighbours.items() if self._surveys else ()  # on its own host the command looks itself
        snapshot = Snapshot(
            rank=self._address.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            command=os.path.basename(sys.argv[0]) if sys.argv else "",
            has_finished=self._communicators.is_closed,
            report=report,
            history=self._recorder.statistics.history(is_whole_job=question.is_whole_job),
            place=self._sampler.place(),
            past_calls=self._past_calls({call["sequence"]: call["number"] for call in report["observed"][-1:]}),
            samples=self._sampler.samples(is_whole_job=question.is_whole_job),
            stacks=sampler.stacks() if question.stacks else [],
            starved=starved,
            changes=self.changes,
            neighbours={
                rank: (pid, _process.is_stopped(pid)) for rank, pid in neighbours if not _process.has_ended(pid)
            },
        )
        return Answer(snapshots=[snapshot])

    def _past_calls(self, still_open: Mapping[str, int]) -> list[PastCall]:
        """The last call of each sequence that the other members have made too, for one that cannot tell itself."""
        latest: dict[str, PastCall] = {}
        for call in reversed(self._recorder.recent(_CALLS_SEARCHED)):
            may_be_open = call.generation == STOCK and call.number >= still_open.get(call.sequence, math.inf)
            if call.state == "completed" and not may_be_open and call.sequence not in latest:
                place, age = sampler.place_of(call.site), time.monotonic() - call.ended
                latest[call.sequence] = PastCall(call.name, [*call.group.id.members], place, age)
        return [*latest.values()]

    def _accept(self, listener: socket.socket) -> None:
        while not self._stopping.is_set():
            try:
                _thread_pool.submit(partial(self._serve, listener.accept()[0]))
            except OSError:  # it has been shut down, or the process is out of descriptors
                self._stopping.wait(1.0)

    def _serve(self, connection: socket.socket) -> None:
        """It greets first, so that the client can choose a rank that runs to relay its question."""
        with connection, contextlib.suppress(OSError, ValueError):
            if _process.peer_of(connection).is_same_user:
                connection.settimeout(_SECONDS_FOR_THE_CLIENT)
                connection.sendall(b"\n")
                with connection.makefile("rb") as stream:
                    question = msgspec.json.decode(stream.readline(_LONGEST_QUESTION), type=Question)
                connection.sendall(f"{as_json(self._relay(question))}\n".encode())

    def _relay(self, question: Question) -> Answer:
        """This rank's answer, together with those of the ranks that the question names."""
        if not question.relay:
            return self.answer(question)
        status, statistics, deadline = self._control.status, self._recorder.statistics, Deadline(question.patience)
        departures = status.departures(question.relay)
        asked_at = statistics.tick(time.monotonic())
        text = as_json(msgspec.structs.replace(question, relay=[]))
        survey = self._surveys.ask(text, question.relay) if self._surveys else None
        whole = self.answer(question)
        whole.departures = departures
        if self._surveys is None or survey is None:
            whole.unreached = question.relay
            return whole
        awaited = {*question.relay} - departures.keys()
        for part in map(read_answer, self._surveys.answers(survey, question.relay, awaited, deadline)):
            whole.traces += part.traces
            whole.snapshots += part.snapshots
            for snapshot in part.snapshots:  # it was taken between these two ticks, whatever its own clock says
                earliest, latest = asked_at + int(question.seconds / TICK) - 1, statistics.tick(time.monotonic())
                snapshot.skew = snapshot.history.last - min(max(snapshot.history.last, earliest), latest)
        return whole

    def _answer_peer(self, question: str) -> str:
        return as_json(self.answer(msgspec.json.decode(question, type=Question)))
