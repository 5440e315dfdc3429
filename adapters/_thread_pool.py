"""The pool from which every helper thread of the library comes.

Threads are reused because torch leaks about 130 bytes for each thread that has ever called Gloo. They are daemons,
unlike `ThreadPoolExecutor`'s, so that they still work while `shutdown` runs at exit.
"""

import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from ._future import Future
from ._locks import RLock
from ._signals import reraise_if_from_handler

T = TypeVar("T")

JOIN_SECONDS = 2.0
"""How long to wait for a task that has been told to end."""

idents: set[int] = set()
"""Of the pool's threads."""

_MAX_IDLE = 16


class _Worker(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="rankgroup-worker", daemon=True)
        self.inbox: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.is_reserved = False  # by a task that lasts as long as its job
        self.is_retiring = False

    def run(self) -> None:
        idents.add(threading.get_ident())
        while self._run_next_task():
            pass
        idents.discard(threading.get_ident())

    def _run_next_task(self) -> bool:
        item = self.inbox.get()
        if item is None:
            return False
        task, future = item
        finish: Callable[[Any], None] = future.set_result
        try:
            outcome = task()
        except BaseException as error:
            finish, outcome = future.set_error, error
        del item, task  # the waiter may reuse the task's memory as soon as it wakes
        # Become idle first, so that a waiter that submits another task gets this thread again.
        with _lock:
            self.is_reserved = False
            stays = not self.is_retiring and len(_idle) < _MAX_IDLE
            if stays:
                _idle.append(self)
            else:
                _workers.discard(self)
        finish(outcome)
        return stays


_lock = RLock()
_workers: set[_Worker] = set()
_idle: list[_Worker] = []


def submit(task: Callable[[], T], *, long_lived: bool = False) -> Future[T]:
    """Start `task` on an idle thread, or on a new one. It never waits behind another task.

    If no thread can start, as during exit on Python 3.12, a task that is not `long_lived` runs on this one.
    """
    future: Future[T] = Future()
    with _lock:
        if _idle:
            worker = _idle.pop()
            worker.is_reserved = long_lived
            worker.inbox.put((task, future))
            return future
    worker = _Worker()
    worker.is_reserved = long_lived
    worker.inbox.put((task, future))
    try:
        _workers.add(worker)
        worker.start()
    except RuntimeError as error:
        reraise_if_from_handler(error)
        if not str(error).startswith("can't"):  # an interrupt has come while `start` waited for the running thread
            raise error.__context__ or error from None
        if long_lived:
            raise
        _workers.discard(worker)
        worker.is_retiring = True
        worker.run()
    return future


def stop() -> None:
    """End the idle threads, and wait briefly for busy ones: a thread still inside torch at exit aborts the process."""
    with _lock:
        stopping = [worker for worker in _workers.copy() if not worker.is_reserved]
        _workers.difference_update(stopping)
        _idle.clear()
        for worker in stopping:
            worker.is_retiring = True
            worker.inbox.put(None)
    deadline = time.monotonic() + JOIN_SECONDS
    for worker in stopping:
        if worker.is_alive() and worker is not threading.current_thread():
            worker.join(deadline - time.monotonic())


def _forget_parents_threads() -> None:
    global _lock
    _lock = RLock()
    _workers.clear()
    _idle.clear()
    idents.clear()


os.register_at_fork(after_in_child=_forget_parents_threads)
