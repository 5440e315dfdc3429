"""Why the interpreter is exiting."""

from __future__ import annotations

import sys


def uncaught_exception() -> BaseException | None:
    """The exception that is ending this process, known without a hook that the program could replace."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    # pytest and interactive prompts record exceptions there too, and carry on.
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return error
