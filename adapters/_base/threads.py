"""The library's threads. They are daemons, so that they can still work during exit."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

Errand: TypeAlias = Callable[[], object]

_TO_STOP = 2.0


def start(role: str, target: Errand) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"rankgroup-{role}", daemon=True)
    thread.start()
    return thread


def try_start(role: str, target: Errand) -> threading.Thread | None:
    try:
        return start(role, target)
    except RuntimeError:  # Python 3.12 starts no thread during exit
        return None


def join(thread: threading.Thread) -> bool:
    if thread is not threading.current_thread():
        thread.join(_TO_STOP)
    return not thread.is_alive()


class Crew:
    """As many threads as there have been errands at one time.

    They are used again because torch leaks about 130 bytes for each thread that has ever called Gloo.
    """

    def __init__(self, role: str) -> None:
        self._role = role
        self._errands: SimpleQueue[tuple[Errand, Errand | None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle: list[None] = []

    def run(self, errand: Errand, announce: Errand | None = None) -> bool:
        """False if there is no thread to be had. The thread counts as idle again by the time of `announce`."""
        try:
            self._idle.pop()
        except IndexError:
            if (thread := try_start(self._role, self._serve)) is None:
                return False
            self._threads.append(thread)
        self._errands.put((errand, announce))
        return True

    def stop(self) -> None:
        """A thread that is still inside torch at exit could abort the process."""
        threads, self._threads = self._threads, []
        for _ in threads:
            self._errands.put(None)
        for thread in threads:
            join(thread)
        self._idle.clear()

    def _serve(self) -> None:
        while order := self._errands.get():
            errand, announce = order
            errand()
            self._idle.append(None)
            if announce:
                announce()
            del order, errand, announce  # or an idle thread would keep their tensors alive
