"""Finding the line of the user's program that made a call."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from types import FrameType

import msgspec

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Site(msgspec.Struct, frozen=True):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "the end of its program"


def main_thread_site() -> Site:
    return site_of(sys._current_frames().get(threading.main_thread().ident or 0))


def warn_user(message: str) -> None:
    site = site_of(sys._getframe())
    warnings.warn_explicit(message, UserWarning, site.file, site.line)


def site_of(frame: FrameType | None) -> Site:
    """The innermost line of a stack that is outside this package."""
    while frame is not None:
        if not (file := frame.f_code.co_filename).startswith(PACKAGE):
            return Site(file, frame.f_lineno)
        frame = frame.f_back
    return Site("", 0)
