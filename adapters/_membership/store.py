"""The key-value store that carries control messages: text only, and never anything pickled."""

import contextlib
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from .. import _thread_pool
from .._future import Future
from .._locks import Lock, RLock
from .._waiting import Ready, polled

T = TypeVar("T")

Holder: TypeAlias = Literal["rank 0", "outside", "program"]
"""Who holds the store. An outside one, a supervisor's or the one given to `init`, may outlive any rank.

Without `init` we borrow the program's, which may hold keys from an earlier run, and which only some ranks use.
"""

_SLOW_SECONDS = 0.5
_UNSET = "\x00"
_EMPTY_QUEUE = "queue"


class Store(Protocol):
    """The part of torch's stores that we use. Every supported version of torch has it.

    Never store an empty value: torch's server without libuv takes 200 ms to send one.
    """

    def set(self, key: str, value: str, /) -> None: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: str, /) -> None: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def wait(self, keys: list[str], /) -> None: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def delete_key(self, key: str, /) -> bool: ...


def peek(store: Store, key: str) -> str | None:
    """Read a key without waiting for it."""
    # Swapping a value for itself changes nothing, and unlike check-then-get it cannot race with a delete.
    value = store.compare_set(key, _UNSET, _UNSET).decode()
    return None if value == _UNSET else value


def enqueue(store: Store, queue: str, line: str) -> None:
    """A queue is one key with a line for each entry, so that adding an entry is a single step."""
    store.append(queue, f"\n{line}")
    store.set(f"{queue}/wake", "1")


def take_all(store: Store, queue: str) -> list[str]:
    """The entries that are there, as the queue's only reader."""
    while entries := (value := peek(store, queue) or "").split("\n")[1:]:
        if store.compare_set(queue, value, _EMPTY_QUEUE).decode() == _EMPTY_QUEUE:  # otherwise one was added meanwhile
            break
    return entries


def await_all(store: Store, queue: str) -> list[str]:
    """Wait until there are entries, and take them."""
    while not (entries := take_all(store, queue)):
        store.wait([f"{queue}/wake"])
        store.delete_key(f"{queue}/wake")
    return entries


class StoreLostError(Exception):
    """The process that hosts the store has gone."""


class StoreClient:
    """This rank's connections to one store. Each costs the holder a file descriptor, so most users share one.

    Requests, which are functions of the store, run one after another on a helper thread. So a frozen store cannot hold
    a call past its deadline.
    """

    def __init__(self, connect: Callable[[], Any], holder: Holder) -> None:
        self.connect = connect  # for a user that waits for keys, since that blocks a connection
        self.holder = holder
        self._shared: Any = None
        self._connecting = Lock()
        self._requests: SimpleQueue[tuple[Callable[[Store], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: Future[None] | None = None
        self._starting = RLock()
        self._busy_since: float | None = None
        self.lost: str | None = None  # why the store can no longer be reached

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _SLOW_SECONDS

    def shared(self) -> Any:
        """The connection for requests that never wait for a key."""
        with self._connecting:
            if self._shared is None:
                self._shared = self.connect()
            return self._shared

    def attempt(self, request: Callable[[Store], T], seconds: float | None = None) -> T | None:
        """The request's result, or None if the store is slow or lost. A slow request is still run later."""
        future = self._submit(request)
        seconds = seconds or (0.01 if self.is_stalled else _SLOW_SECONDS)
        return future.result() if future.wait(seconds) and not isinstance(future.error, StoreLostError) else None

    def until(self, request: Callable[[Store], bool]) -> Ready:
        """A `Ready` that repeats `request` until it returns True. It raises `StoreLostError`."""
        running: list[Future[bool]] = []

        def test() -> bool:
            if not running:
                running.append(self._submit(request))
            return running[0].wait(0.05) and running.pop().result()

        return polled(test, longest_sleep=0.05)

    def barrier(self, key: str, size: int, seconds: float) -> None:
        """Wait until `size` processes have called this, for that long at most, or until the store is lost."""
        self.attempt(lambda store: store.add(key, 1))
        with contextlib.suppress(StoreLostError):
            self.until(lambda store: store.add(key, 0) >= size)(seconds)

    def listen(self, step: Callable[[Store], bool]) -> Future[None]:
        """Repeat a step that blocks on the store, until it returns False or the store is lost.

        Before exit, wake the step and wait for the future: a thread still inside the store aborts the process.
        """

        def repeat() -> None:
            try:
                store = self.connect()
                while True:
                    try:
                        if not step(store):
                            return
                    except RuntimeError:
                        store.check([""])  # raises again, unless the step merely outlasted the store's timeout
            except (RuntimeError, OSError):
                return

        return _thread_pool.submit(repeat, long_lived=True)

    def start(self) -> None:
        with self._starting:
            self._thread = self._thread or _thread_pool.submit(self._serve, long_lived=True)

    def stop(self) -> None:
        self.lost = self.lost or "this rank has shut down"
        if self._thread is not None:
            self._requests.put(None)
            self._thread.wait(_thread_pool.JOIN_SECONDS)
        self._shared = None

    def _submit(self, request: Callable[[Store], T]) -> Future[T]:
        future: Future[T] = Future()
        if self.lost:
            future.set_error(StoreLostError(self.lost))
        else:
            self.start()
            self._requests.put((request, future))
        return future

    def _serve(self) -> None:
        while item := self._requests.get():
            request, future = item
            self._busy_since = time.monotonic()
            try:
                if self.lost:
                    raise StoreLostError(self.lost)
                future.set_result(request(self.shared()))
            except (RuntimeError, OSError) as error:  # what torch's stores raise
                self.lost = str(error).partition("\n")[0] or type(error).__name__
                future.set_error(StoreLostError(self.lost))
            except Exception as error:
                future.set_error(error)
            self._busy_since = None
