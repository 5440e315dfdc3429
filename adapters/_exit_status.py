"""Why the interpreter is exiting, which Python does not tell an exit handler."""

from __future__ import annotations

import builtins
import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar, NoReturn

from ._call_site import Site, caller_of, main_thread_frame, site_of

_EXITS_AFTER_TARGET = os.path.join("multiprocessing", "spawn.py")

_child: _Child | None = None


class FailedExit(SystemExit):
    """What `sys.exit`, `exit` and `quit` raise for a status other than 0, after `watch_exits`."""

    ending: ClassVar[FailedExit | None] = None
    site: Site

    def __getattribute__(self, name: str) -> Any:
        # If `code` is read with no calling frame, the interpreter is reading it, so nothing has caught this exception.
        if name == "code" and sys._getframe().f_back is None:
            FailedExit.ending = self
        return super().__getattribute__(name)


def failure() -> BaseException | None:
    """The uncaught exception that is ending this process, or the `sys.exit` with a status other than 0."""
    if _child is not None and (in_target := _child.failure()):
        return in_target
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    # pytest and interactive prompts record exceptions there too, and carry on.
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return FailedExit.ending
    return error


def status(cause: BaseException | None) -> int:
    if isinstance(cause, FailedExit) and isinstance(cause.code, int):
        return cause.code
    return 0 if cause is None else 1


def as_in_a_shell(child_status: int) -> int:
    """Python gives a child that a signal has ended a negative status."""
    return child_status if child_status >= 0 else 128 - child_status


def at_once(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(code)


def record_uncaught(leaving: SystemExit) -> FailedExit | None:
    """For code that runs the program, and so sees a `raise SystemExit` too. Returns the failure, if it is one."""
    if isinstance(leaving, FailedExit):
        FailedExit.ending = leaving
    elif leaving.code not in (None, 0):
        *_, (frame, line) = traceback.walk_tb(leaving.__traceback__)
        FailedExit.ending = FailedExit(leaving.code)
        FailedExit.ending.site = Site(frame.f_code.co_filename, line)
    return FailedExit.ending


def watch_exits() -> None:
    """Wrap the functions that exit. Otherwise a rank that calls `sys.exit(1)` would wait for peers that wait for it."""
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):  # `python -S` lacks the builtins
            setattr(module, name, _watched(getattr(module, name)))


def _watched(original: Callable[[Any], NoReturn]) -> Callable[[Any], NoReturn]:
    @functools.wraps(original)
    def watched(code: Any = None) -> NoReturn:
        if code in (None, 0) or threading.current_thread() is not threading.main_thread():
            original(code)
        leaving = FailedExit(code)
        leaving.site = site_of(sys._getframe())
        if _child is not None and not caller_of(sys._getframe()).file.endswith(_EXITS_AFTER_TARGET):
            _child.last_exit = leaving
        raise leaving

    return watched


def watch_multiprocessing(at_exit: Callable[[], None]) -> None:
    """If this process is a `multiprocessing` child, make sure that `at_exit` is called."""
    global _child
    _child = None
    for frame, _ in traceback.walk_stack(main_thread_frame()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
            _child = _Child(frame, at_exit)
            return


class _Child:
    """The end of a `multiprocessing` child, which catches its own exceptions and may skip the exit handlers."""

    def __init__(self, entry: FrameType, at_exit: Callable[[], None]) -> None:
        self._entry = entry  # of the function in multiprocessing that calls the child's target
        self._at_exit = at_exit
        self._propagating: BaseException | None = None
        self.last_exit: SystemExit | None = None
        multiprocessing.util.Finalize(None, self._finalize, exitpriority=100)

    def failure(self) -> BaseException | None:
        """What the target has raised, if it has ended."""
        error = self._propagating
        code = self._entry.f_locals.get("exitcode")
        if code == 0:  # then `error` is one that the parent was handling when it forked
            return None
        if error is None and code:
            has_exited = self.last_exit is not None and self.last_exit.code == code
            error = self.last_exit if has_exited else ChildProcessError(f"its exit code is {code}")
        if isinstance(error, SystemExit):
            # torch.multiprocessing.spawn catches the real exception, and then calls sys.exit(1).
            return None if error.code in (None, 0) else error.__context__ or error
        return error

    def _finalize(self) -> None:
        """Older versions of Python call this while the exception propagates, and newer ones from an exit handler."""
        self._propagating = self._propagating or sys.exc_info()[1]
        if self.failure():
            self._at_exit()
        elif multiprocessing.get_start_method(allow_none=True) != "spawn":  # which runs the exit handlers
            threading._shutdown()  # type: ignore[attr-defined]  # joins the program's threads, as an exit would first
            self._at_exit()
