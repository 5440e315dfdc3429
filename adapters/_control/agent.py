"""Asking ranks what they are doing, and answering. It costs nothing until somebody asks."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable
from functools import partial

from .._base.store import Connect, Store, peek
from .._base.waiting import Deadline
from .notices import Report
from .threads import Clerk, Listener

_TO_ANSWER = 1.5
_TO_DUMP = 0.75  # together with the above, under the 3 s by which a timeout may be late


class Agent:
    """Answers from a thread once told to `listen`; before that, only while this rank waits in a call."""

    def __init__(self, clerk: Clerk, rank: int, report: Callable[[], Report], dump: Callable[[], None]) -> None:
        self._dump = dump
        self._clerk = clerk
        self._rank = rank
        self._report = report
        self._question = f"question/{rank}"
        self._listener: Listener | None = None
        self._stopping = False

    def listen(self, connect: Connect) -> None:
        def step(store: Store) -> bool:
            store.wait([self._question])
            self._answer(store)
            return not self._stopping

        self._listener = Listener("agent", connect, step)

    def answer_if_asked(self) -> None:
        if self._listener is None:
            self._clerk.attempt(self._answer)

    def inquire(
        self, ranks: Iterable[int], follow: Callable[[Report], Iterable[int]] = lambda report: ()
    ) -> dict[int, Report | None]:
        """The reports of `ranks`, and of those that `follow` finds in a report. None for no answer.

        The calls in them are as old as they would be now, however early their rank answered.
        """
        deadline = Deadline(_TO_ANSWER)
        reports: dict[int, Report | None] = {self._rank: self._report()}
        heard = {self._rank: time.monotonic()}
        wanted = set(ranks)
        while True:
            unasked = wanted - reports.keys()
            reports.update(dict.fromkeys(unasked))
            silent = [rank for rank, report in reports.items() if report is None]
            if not silent or deadline.expired or self._clerk.lost:
                break
            self.answer_if_asked()
            for rank, report in (self._clerk.attempt(partial(_collect, unasked, silent)) or {}).items():
                reports[rank], heard[rank] = report, time.monotonic()
                wanted.update(follow(report))
            time.sleep(0.01)
        for rank, answer in reports.items():
            for call in answer["calls"] if answer else ():
                call["age"] += time.monotonic() - heard[rank]
        return reports

    def request_traces(self, size: int) -> None:
        """Have every other rank write its trace: those that know of no failure are often its cause."""
        peers = [rank for rank in range(size) if rank != self._rank]

        def request(store: Store) -> None:
            for rank in peers:
                store.set(f"dump/{rank}", "1")
                store.set(f"question/{rank}", "?")

        self._clerk.attempt(request)
        deadline = Deadline(_TO_DUMP if self._listener else 0)
        while peers and not deadline.expired and not self._clerk.lost:
            time.sleep(0.01)
            left = self._clerk.attempt(lambda store: [rank for rank in peers if store.check([f"dump/{rank}"])])
            peers[:] = peers if left is None else left

    def stop(self) -> None:
        if self._listener is not None:
            self._stopping = True
            self._clerk.attempt(lambda store: store.set(self._question, "stop"))
            self._listener.join()

    def _answer(self, store: Store) -> None:
        if store.check([self._question]):
            store.delete_key(self._question)
            store.set(f"answer/{self._rank}", json.dumps(self._report()))
            if store.check([f"dump/{self._rank}"]):
                self._dump()
                store.delete_key(f"dump/{self._rank}")


def _collect(unasked: Iterable[int], silent: Iterable[int], store: Store) -> dict[int, Report]:
    for rank in unasked:
        store.delete_key(f"answer/{rank}")
        store.set(f"question/{rank}", "?")
    return {rank: json.loads(text) for rank in silent if (text := peek(store, f"answer/{rank}"))}
