"""Finding the line of the user's program that made a call."""

import gc
import os
import sys
import sysconfig
import threading
import warnings
from operator import methodcaller
from types import FrameType
from typing import Any

import msgspec

PACKAGE = os.path.dirname(__file__) + os.sep

_MAIN_THREAD = threading.main_thread().ident
_TORCH = f"{os.sep}torch{os.sep}"
_PYTHON = ("<frozen ", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")))
_WAITING = tuple(f"{os.sep}{name}.py" for name in ("threading", "selectors", "connection"))
TORCH_WRAPPERS = ("distributed_c10d.py", "c10d_logger.py", "typing_extensions.py", "warnings.py")

# Whose code a file is, from the least to the most telling.
_OURS, _TORCHS_OR_PYTHONS, _A_LIBRARYS, _THE_USERS = range(4)


class _Owners(dict[str, int]):
    def __missing__(self, file: str) -> int:
        _, folder, inside = file.replace("dist-packages", "site-packages").rpartition("site-packages")
        if file.startswith(PACKAGE):
            owner = _OURS
        elif folder:
            owner = _TORCHS_OR_PYTHONS if inside.startswith(_TORCH) else _A_LIBRARYS
        else:
            owner = _TORCHS_OR_PYTHONS if file.startswith(_PYTHON) else _THE_USERS
        self[file] = owner
        return owner


_owners = _Owners()


class Site(msgspec.Struct, frozen=True):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "the end of its program"


def main_thread_frame() -> FrameType | None:
    main = threading.main_thread().ident
    return sys._getframe(1) if main == threading.get_ident() else current_frames().get(main)


def has_other_threads() -> bool:
    """Whether the program has threads that may yet make a call: any but daemons that wait in the standard library."""
    frames = current_frames()
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and not thread.name.startswith("rankgroup"):
            frame = frames.get(thread.ident)
            is_busy = frame is not None and not (thread.daemon and frame.f_code.co_filename.endswith(_WAITING))
            if is_busy or thread.ident == threading.get_ident():
                return True
    return False


def current_frames() -> dict[int | None, FrameType]:
    """The collector is off meanwhile: inside `_current_frames` it can deadlock the process (CPython's gh-106883)."""
    results: list[Any] = []
    try:
        # All in one step, so that no other thread can turn the collector on in between.
        results.extend(map(methodcaller("__call__"), (gc.isenabled, gc.disable, sys._current_frames)))
    finally:
        if results and results[0]:
            gc.enable()
    frames: dict[int | None, FrameType] = results.pop()
    # This frame refers to the dict. In a cycle with it, every thread's tensors would live until the next collection.
    del frames[threading.get_ident()]
    return frames


def is_ours(file: str) -> bool:
    return _owners[file] == _OURS


def main_thread_site() -> Site:
    return site_of(main_thread_frame())


def warn_user(message: str) -> None:
    site = site_of(sys._getframe())
    warnings.warn_explicit(message, UserWarning, site.file, site.line)


def site_of(frame: FrameType | None, *, or_main_thread: bool = False) -> Site:
    """The innermost line of the user's own code; or, in a program that is installed, of any library but torch.

    `or_main_thread` is for a thread that runs only torch's code, as for a hook, and so works for the main thread.
    """
    best, best_owner = None, _OURS
    while frame is not None:
        if (owner := _owners[frame.f_code.co_filename]) == _THE_USERS:
            return Site(frame.f_code.co_filename, frame.f_lineno or 0)
        if owner > best_owner:
            best, best_owner = frame, owner
        frame = frame.f_back
    if or_main_thread and best_owner < _A_LIBRARYS:
        return main_thread_site()
    return Site(best.f_code.co_filename, best.f_lineno or 0) if best else Site("", 0)


def innermost_site(frame: FrameType | None) -> Site:
    """The innermost line of the user's code or of any library but torch."""
    while frame is not None and _owners[frame.f_code.co_filename] < _A_LIBRARYS:
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno or 0) if frame else Site("", 0)


def waiting_thread() -> int:
    """This thread's ident; or 0 for one that Python has not started, such as autograd's, which works for another."""
    ident = threading.get_ident()
    return ident if ident == _MAIN_THREAD or not threading.current_thread().name.startswith("Dummy-") else 0


def caller_of(frame: FrameType | None, skipping: tuple[str, ...] = ()) -> Site:
    """The innermost line that is outside this package, and not in a file whose name ends in one of `skipping`."""
    while frame is not None:
        if _owners[file := frame.f_code.co_filename] != _OURS and not file.endswith(skipping):
            return Site(file, frame.f_lineno or 0)
        frame = frame.f_back
    return Site("", 0)


def calling_line(frame: FrameType) -> str:
    """What `checks="strict"` compares. torch's own tools, such as `Join`, match different lines on purpose."""
    site = caller_of(frame, TORCH_WRAPPERS)
    return str(site) if site.file and _owners[site.file] > _TORCHS_OR_PYTHONS else "inside torch"
