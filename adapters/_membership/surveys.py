"""Putting a question to many ranks through the store, where an answer may take seconds. Questions are numbered."""

import json
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import partial

from .. import _thread_pool
from .._waiting import Deadline
from .store import Store, StoreClient, peek

_COUNT = "surveys"
_MOST_AT_ONCE = 8
_ANSWERS_AT_ONCE = 16  # so that no request holds the store's thread for long
_SECONDS_FOR_A_REQUEST = 0.5


class Surveys:
    def __init__(self, client: StoreClient, rank: int, answer: Callable[[str], str]) -> None:
        self._client, self._rank, self._answer = client, rank, answer
        self._seen: deque[int] = deque(maxlen=_MOST_AT_ONCE)

    def ask(self, question: str, ranks: Collection[int]) -> int | None:
        """Returns the survey's number, or None if the store does not answer."""

        def request(store: Store) -> int:
            number = store.add(_COUNT, 1)
            store.set(f"survey/{number}", json.dumps([question, [*ranks]]))
            for rank in ranks:
                store.set(f"question/{rank}", "?")  # which wakes its agent
            return number

        return None if self._client.is_stalled else self._client.attempt(request, _SECONDS_FOR_A_REQUEST)

    def answers(self, number: int, ranks: Collection[int], awaited: Collection[int], until: Deadline) -> Iterator[str]:
        """Those of `ranks`, as they come. It ends the survey once the `awaited` ones have answered."""
        silent = {*ranks}
        try:
            while silent:
                found = self._client.attempt(partial(_take, number, [*silent]), _SECONDS_FOR_A_REQUEST) or {}
                silent -= found.keys()
                yield from found.values()
                if len(found) < _ANSWERS_AT_ONCE:
                    if until.expired or silent.isdisjoint(awaited):
                        return
                    time.sleep(0.01)
        finally:
            keys = [f"survey/{number}", *(f"survey/{number}/{rank}" for rank in silent)]
            self._client.attempt(lambda store: [*map(store.delete_key, keys)], 0.05)

    def answer_new(self, store: Store) -> None:
        """For the agent, which must not be held up."""
        count = int(peek(store, _COUNT) or 0)
        for number in range(max(count - _MOST_AT_ONCE, 0) + 1, count + 1):
            if number not in self._seen and (text := peek(store, f"survey/{number}")):
                self._seen.append(number)
                question, ranks = json.loads(text)
                if self._rank in ranks:
                    _thread_pool.submit(partial(self._reply, number, question))

    def _reply(self, number: int, question: str) -> None:
        def post(store: Store) -> None:
            if store.check([f"survey/{number}"]):
                store.set(f"survey/{number}/{self._rank}", answer)

        answer = self._answer(question)
        self._client.attempt(post)


def _take(number: int, ranks: Collection[int], store: Store) -> dict[int, str]:
    found: dict[int, str] = {}
    for rank in ranks:
        if len(found) < _ANSWERS_AT_ONCE and (text := peek(store, f"survey/{number}/{rank}")):
            store.delete_key(f"survey/{number}/{rank}")
            found[rank] = text
    return found
