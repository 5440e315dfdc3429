"""Deadlines for transfers on the GPU, which go on after their calls have returned.

A kernel that waits for an absent peer blocks its stream for ever. So a helper thread watches every launch until it has
ended. If one cannot end and its call has returned, the process ends, as in torch: an abort would let the stream, and so
the program, go on with undefined data.
"""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Protocol

from .. import _thread_pool
from .._locks import Lock
from .._signals import reraise_if_from_handler
from .._transport.interface import DeviceTransport, Launch
from .call import Call

_PAUSE = 0.05

# A launch that ends within this many seconds costs no query of the GPU, and none of the store. For slower
# ones, it is also the pause between two looks at the store.
_USUAL_SECONDS = 0.5


class LaunchWatchdog(Protocol):
    """The part of a call's `Watchdog` that is still needed after the call has returned."""

    def check_launch(self) -> None: ...

    def end_process(self, error: Exception) -> None: ...

    def translating_errors(self) -> contextlib.AbstractContextManager[None]: ...


@dataclass(eq=False, slots=True)
class Watched:
    owner: object  # the communicator
    call: Call
    watchdog: LaunchWatchdog
    transport: DeviceTransport
    launch: Launch | None = None  # None while it is being launched, which can block too
    started: float = field(default_factory=time.monotonic)

    def has_ended(self) -> bool:
        return self.transport.is_aborted or (self.launch is not None and self.launch.has_ended())


class LaunchMonitor:
    def __init__(self) -> None:
        self._watched: dict[Watched, None] = {}  # oldest first
        self._checked: dict[DeviceTransport, float] = {}  # when a slow launch was last given to its watchdog
        self._lock = Lock()
        self._has_thread = False
        self._running = Lock()  # held by that thread

    def watch(self, owner: object, call: Call, watchdog: LaunchWatchdog, transport: DeviceTransport) -> Watched:
        """Call it just before a launch, and then set the result's `launch`."""
        watched = Watched(owner, call, watchdog, transport)
        with self._lock:
            self._watched[watched] = None
            try:
                if not self._has_thread:
                    _thread_pool.submit(self._run, long_lived=True)  # if an interrupt repeats this, the second waits
                    self._has_thread = True
            except RuntimeError as error:  # no thread can start during exit on Python 3.12
                reraise_if_from_handler(error)
                del self._watched[watched]
        return watched

    def forget(self, watched: Watched) -> None:
        self._watched.pop(watched, None)

    def is_idle(self, owner: object = None) -> bool:
        """Whether all launches have ended, or all of that communicator."""
        for watched in self._watched.copy():
            if owner in (None, watched.owner):
                if not watched.has_ended():
                    return False
                self.forget(watched)
        return True

    def _run(self) -> None:
        with self._running:
            while True:
                time.sleep(_PAUSE)
                self._check_all()
                with self._lock:
                    if not self._watched:
                        self._checked.clear()
                        self._has_thread = False
                        return

    def _check_all(self) -> None:
        for watched in self._watched.copy():
            try:
                with watched.watchdog.translating_errors():
                    self._check(watched)
            except Exception as error:
                reraise_if_from_handler(error)
                self._give_up(watched, error)

    def _give_up(self, failed: Watched, error: Exception) -> None:
        """An abort ends every launch on the transport, so it is safe only if each of their calls raises."""
        unended = [each for each in self._watched.copy() if each.transport is failed.transport]
        unended = [each for each in unended if each is failed or not each.has_ended()]
        if returned := [each.watchdog for each in unended if each.call.state == "completed"]:
            returned[0].end_process(error)
        # A call that has made its launch may yet return. If it does, the next look ends the process.
        elif all(each.call.ended for each in unended) or any(each.launch is None for each in unended):
            failed.transport.abort()

    def _check(self, watched: Watched) -> None:
        launch, transport, now = watched.launch, watched.transport, time.monotonic()
        if transport.is_aborted or (launch and launch.is_known_to_have_ended()):
            self.forget(watched)
            return
        if launch and launch.has_failed():
            raise RuntimeError("NCCL has reported an error in the transfer")
        # A transport's launches end in order, so one look at its oldest serves for the rest.
        is_slow = max(watched.started, self._checked.get(transport, 0.0)) + _USUAL_SECONDS <= now
        if is_slow or watched.call.deadline <= now:
            if watched.has_ended():
                self.forget(watched)
            else:
                self._checked[transport] = now
                watched.watchdog.check_launch()
