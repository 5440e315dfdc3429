"""Signals while the program waits for a call.

Gloo finishes the call first, so a program may catch Ctrl-C, and then make further calls to save its state. Here a call
gets a few seconds for that, so that a job which is stuck can still be interrupted.
"""

import _signal  # type: ignore[import-not-found]  # `signal`'s own functions take ten times as long
import _thread
import signal
import threading
from typing import Any

from ..._communicator.work import Work, ignore_error

SECONDS_TO_FINISH = 2.0

# Those that a scheduler, a user or a timer sends to have a program save its state.
_SIGNALS = [int(getattr(signal, f"SIG{name}")) for name in "HUP INT QUIT USR1 USR2 ALRM TERM XCPU".split()]  # noqa: SIM905
_NOT_THE_PROGRAMS = (int(signal.SIG_DFL), int(signal.SIG_IGN), None, signal.default_int_handler)
_SIGINT = int(signal.SIGINT)


def may_run_a_handler() -> bool:
    """Whether one of the program's own may run on this thread."""
    has_handler = not all(map(_NOT_THE_PROGRAMS.__contains__, map(_signal.getsignal, _SIGNALS)))
    return has_handler and threading.current_thread() is threading.main_thread()


def finish(work: Work[Any]) -> None:
    """Wait for a call that runs on another thread. If a signal handler raises, the call is still going on."""
    try:
        work.wait()
    except BaseException:
        ignore_error(work)
        work._wait_at_most(SECONDS_TO_FINISH)
        raise


class DeferredInterrupt:
    """A `KeyboardInterrupt` is raised when the block ends, or after `SECONDS_TO_FINISH`, or at a second Ctrl-C."""

    _is_deferring = False
    _timer: threading.Timer | None = None

    def __enter__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and _signal.getsignal(_SIGINT) is signal.default_int_handler:
            self._is_deferring = True
            _signal.signal(_SIGINT, self._defer)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_deferring:
            _signal.signal(_SIGINT, signal.default_int_handler)
        if self._timer:
            self._timer.cancel()
            if kind is not KeyboardInterrupt:
                raise KeyboardInterrupt

    def _defer(self, *_: object) -> None:
        _signal.signal(_SIGINT, signal.default_int_handler)
        self._timer = threading.Timer(SECONDS_TO_FINISH, _thread.interrupt_main)
        self._timer.daemon = True
        self._timer.start()
