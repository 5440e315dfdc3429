"""Where in the program something happens."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType
from typing import NamedTuple

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "the end of its program"


def main_thread_site() -> Site:
    return site_of(sys._current_frames().get(threading.main_thread().ident or 0))


def site_of(frame: FrameType | None) -> Site:
    """The innermost line of a stack that is not the library's."""
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno) if frame else Site("", 0)
