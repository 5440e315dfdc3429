"""Writing the trace when a scheduler sends SIGTERM. The signal then has the effect that it would have had."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from .. import _process, _thread_pool
from .._locks import Lock
from .._transport import shm_segment
from .recorder import Recorder

_recorders: WeakSet[Recorder] = WeakSet()
_writing = Lock()
_doorbells: dict[int, int] = {}  # by pid: the end of a pipe that the signal's handler writes to


def watch(recorder: Recorder) -> None:
    if not shm_segment.IS_COMPILED:
        return
    if not _doorbells:
        # `signal.signal` calls this. A handler that the program sets later is to come after ours too.
        module: Any = sys.modules["_signal"]
        module.signal = _holding_afterwards(module.signal)
        atexit.register(_release_at_exit)
    if _process.pid not in _doorbells:
        _recorders.clear()  # those of a parent
        ringing, _doorbells[_process.pid] = os.pipe()
        _thread_pool.submit(lambda: _write_when_rung(ringing), long_lived=True)
        # Only once. A handler in C that has been set since may pass the signal on to ours, which would pass it back.
        shm_segment.native.hold_sigterm(_doorbells[_process.pid])
    _recorders.add(recorder)


def unwatch(recorder: Recorder) -> None:
    if recorder in _recorders:
        with _writing:
            _recorders.discard(recorder)


def _write_when_rung(ringing: int) -> None:
    while os.read(ringing, 1):
        with _writing:
            for recorder in [*_recorders]:
                recorder.dump_on_failure()
        shm_segment.native.release_sigterm()


def _release_at_exit() -> None:
    if _process.pid in _doorbells:
        with _writing:
            shm_segment.native.release_sigterm()


def _holding_afterwards(set_handler: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
    def set_and_hold(number: int, handler: Any) -> Any:
        previous = set_handler(number, handler)
        if number == signal.SIGTERM and _process.pid in _doorbells:
            shm_segment.native.hold_sigterm(_doorbells[_process.pid])
        return previous

    return set_and_hold
