"""Letting an exception from the program's signal handler through unchanged.

Python runs a handler in the middle of whatever the main thread is doing. Its exception may be of any class,
so code that catches or translates errors has to ask where the exception came from.
"""

import inspect
import signal
import traceback
from itertools import pairwise
from types import FrameType


def reraise_if_from_handler(error: BaseException) -> None:
    """Call it first in an `except` clause that would otherwise swallow or replace `error`."""
    if is_from_handler(error):
        raise error


def is_from_handler(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_is_handler(frame, interrupted) for interrupted, frame in pairwise(frames))


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    # A handler receives the frame that it interrupted. One that deletes that argument is recognised by its code.
    _, star_args, _, variables = inspect.getargvalues(frame)
    extra = variables.get(star_args or "")
    if any(value is interrupted for value in (*variables.values(), *(extra if type(extra) is tuple else ()))):
        return True
    return any(getattr(signal.getsignal(number), "__code__", None) is frame.f_code for number in signal.Signals)
