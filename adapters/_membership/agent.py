"""Asking other ranks what they are doing, and answering them. It costs nothing until a rank asks."""

import json
import time
from collections.abc import Callable, Iterable
from functools import partial

from .._future import Future
from .._thread_pool import JOIN_SECONDS
from .._waiting import Deadline
from .records import Report, post_answer
from .store import Store, StoreClient, peek

# A timeout error may be raised at most 3 s late, so these must add up to less than that.
_SECONDS_TO_ANSWER = 1.5
_SECONDS_TO_DUMP = 0.75


class Agent:
    """After `listen` it answers from a thread. Without that, it answers only when `answer_if_asked` is called."""

    def __init__(self, client: StoreClient, rank: int, report: Callable[[], Report], dump: Callable[[], None]) -> None:
        self._client = client
        self._rank = rank
        self._report = report
        self._dump_trace = dump
        self._question = f"question/{rank}"
        self._listener: Future[None] | None = None
        self._is_stopping = False
        self.on_question: Callable[[Store], None] | None = None

    def listen(self) -> None:
        def step(store: Store) -> bool:
            store.wait([self._question])
            self._answer(store)
            return not self._is_stopping

        self._listener = self._client.listen(step)

    def answer_if_asked(self) -> None:
        if self._listener is None:
            self._client.attempt(self._answer)

    def collect_reports(
        self,
        ranks: Iterable[int],
        also_ask: Callable[[Report], Iterable[int]] = lambda report: (),
        unless: Callable[[], bool] = lambda: False,
    ) -> dict[int, Report | None]:
        """The reports of `ranks`, and of the ranks that `also_ask` finds in a report. None means no answer.

        It stops waiting for answers once `unless` is true.
        """
        deadline = Deadline(_SECONDS_TO_ANSWER)
        reports: dict[int, Report | None] = {self._rank: self._report()}
        answered_at = {self._rank: time.monotonic()}
        wanted = set(ranks)
        while True:
            unasked = wanted - reports.keys()
            reports.update(dict.fromkeys(unasked))
            silent = [rank for rank, report in reports.items() if report is None]
            if not silent or deadline.expired or self._client.lost or unless():
                break
            self.answer_if_asked()
            for rank, report in (self._client.attempt(partial(_ask_and_read, unasked, silent)) or {}).items():
                reports[rank] = report
                answered_at[rank] = time.monotonic()
                wanted.update(also_ask(report))
            time.sleep(0.01)
        for rank, answer in reports.items():  # make all ages relative to now
            for call in answer["calls"] if answer else ():
                call["age"] += time.monotonic() - answered_at[rank]
        return reports

    def read_and_ask(self, asked: Iterable[int], ranks: Iterable[int]) -> list[Report]:
        """Without waiting: the answers of those that were `asked` before. Then `ranks` are asked."""

        def request(store: Store) -> list[Report]:
            reports = _read(store, asked)
            _ask(store, ranks)
            return [*reports.values()]

        return self._client.attempt(request) or []

    def request_traces(self, size: int) -> None:
        """Have every other rank write its trace. The rank that causes a failure often does not know of it."""
        peers = [rank for rank in range(size) if rank != self._rank]

        def request(store: Store) -> None:
            for rank in peers:
                store.set(f"dump/{rank}", "1")
                store.set(f"question/{rank}", "?")

        self._client.attempt(request)
        deadline = Deadline(_SECONDS_TO_DUMP if self._listener else 0)
        while peers and not deadline.expired and not self._client.lost:
            time.sleep(0.01)
            left = self._client.attempt(lambda store: [rank for rank in peers if store.check([f"dump/{rank}"])])
            peers[:] = peers if left is None else left

    def stop(self) -> None:
        if self._listener is not None:
            self._is_stopping = True
            self._client.attempt(lambda store: store.set(self._question, "stop"))
            self._listener.wait(JOIN_SECONDS)

    def _answer(self, store: Store) -> None:
        if store.check([self._question]):
            store.delete_key(self._question)
            post_answer(store, self._rank)
            store.set(f"answer/{self._rank}", json.dumps(self._report()))
            if on_question := self.on_question:
                on_question(store)
            if store.check([f"dump/{self._rank}"]):
                self._dump_trace()
                store.delete_key(f"dump/{self._rank}")


def _ask_and_read(unasked: Iterable[int], silent: Iterable[int], store: Store) -> dict[int, Report]:
    _ask(store, unasked)
    return _read(store, silent)


def _ask(store: Store, ranks: Iterable[int]) -> None:
    for rank in ranks:
        store.delete_key(f"answer/{rank}")
        store.set(f"question/{rank}", "?")


def _read(store: Store, ranks: Iterable[int]) -> dict[int, Report]:
    return {rank: json.loads(text) for rank in ranks if (text := peek(store, f"answer/{rank}"))}
