"""The order of the calls that a program makes from its futures' callbacks, as DDP's PowerSGD hook does.

NCCL's futures are complete at launch, so a callback runs where it is attached, and its calls have the same place in the
order on every rank. Ours complete later, at a different point on each rank. So a group's futures are completed, and
their callbacks run, in turns on one thread, and the calls that the program makes meanwhile wait for their turn too.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ... import _thread_pool
from ..._call_site import Site
from ..._future import Future, drop_tracebacks
from ..._locks import Lock
from ...torch import private

T = TypeVar("T")


class _Thread(threading.local):
    runs: "CallbackQueue | None" = None  # whose turns this thread runs
    in_callback_of: "CallbackQueue | None" = None


_thread = _Thread()
_queue_of: weakref.WeakKeyDictionary[Any, "CallbackQueue"] = weakref.WeakKeyDictionary()  # by torch's future


class CallbackQueue:
    def __init__(self) -> None:
        self._turns: deque[tuple[Callable[[], Any], Future[Any]]] = deque()  # the first is running
        self._running = Lock()  # held by the thread that runs them

    @property
    def is_running_here(self) -> bool:
        return _thread.runs is self

    @property
    def holds_calls_back(self) -> bool:
        return bool(self._turns) and _thread.runs is not self

    @property
    def is_in_another_groups_callback(self) -> bool:
        """Such a call has no fixed place among this group's others."""
        return _thread.in_callback_of not in (None, self)

    def submit(self, task: Callable[[], T], site: Site | None = None) -> Future[T]:
        """Run it after all earlier turns. From within a turn, that is now. `site` is as for `Future`."""
        future = Future[T](site)
        if _thread.runs is self:
            _run(task, future)
            return future
        self._turns.append((task, future))
        if not self._running.locked():  # should that start two, the second finds nothing to do
            _thread_pool.submit(self._run_turns)
        return future

    def await_turn(self) -> None:
        if self.holds_calls_back:
            self.submit(lambda: None).result()

    def keep_order_of(self, future: T) -> T:
        """Give turns to the callbacks of one of torch's futures, which must itself be completed in a turn."""
        _queue_of[future] = self
        return future

    def _run_turns(self) -> None:
        _thread.runs = _thread.in_callback_of = self
        while self._turns:  # again, since `submit` may have found the lock still held
            with self._running:
                while self._turns:
                    _run(*self._turns[0])
                    self._turns.popleft()
        _thread.runs = _thread.in_callback_of = None


def is_in_a_callback() -> bool:
    return _thread.in_callback_of is not None


def _run(task: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(task())
    except BaseException as error:
        drop_tracebacks(error)
        future.set_error(error)


def _attach(attach: Callable[..., Any], future: Any, callback: Callable[[Any], Any]) -> Any:
    """Stands in for `then` and `add_done_callback`."""
    if (queue := _queue_of.get(future)) is None:
        return attach(future, callback)
    if queue.holds_calls_back:
        turn = torch.futures.Future[None]()
        chained = attach(turn, lambda _: callback(future))
        queue.submit(lambda: turn.set_result(None))
    else:  # it is complete, so torch runs the callback now
        outer, _thread.in_callback_of = _thread.in_callback_of, _thread.in_callback_of or queue
        try:
            chained = attach(future, callback)
        finally:
            _thread.in_callback_of = outer
    return chained and queue.keep_order_of(chained)


def _on_collected(futures: Sequence[Any], collected: Any) -> None:
    if len(queues := {*map(_queue_of.get, futures)}) == 1 and (queue := queues.pop()):
        queue.keep_order_of(collected)


def watch_futures() -> None:
    private.wrap_collect_all(_on_collected)
    for name in ("then", "add_done_callback"):
        private.wrap_method(private.TorchFuture, name, _attach)
