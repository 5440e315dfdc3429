"""The end of a `multiprocessing` child, which catches its own exceptions and may skip the exit handlers."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from ._call_site import main_thread_frame


class ChildProcess:
    def __init__(self, entry: FrameType, at_exit: Callable[[], None]) -> None:
        self._entry = entry  # of the function in multiprocessing that calls the child's target
        self._at_exit = at_exit
        self._propagating: BaseException | None = None
        self.last_exit: SystemExit | None = None
        multiprocessing.util.Finalize(None, self._finalize, exitpriority=100)

    @classmethod
    def watch(cls, at_exit: Callable[[], None]) -> ChildProcess | None:
        """Make sure that `at_exit` is called. Returns None unless this process is such a child."""
        for frame, _ in traceback.walk_stack(main_thread_frame()):
            if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
                return cls(frame, at_exit)
        return None

    def failure(self) -> BaseException | None:
        """What the target has raised, if it has ended."""
        error, code = self._propagating, self._entry.f_locals.get("exitcode")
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
