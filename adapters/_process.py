"""This process: its forks, its file descriptors, its optional libraries, and which other processes it can see."""

import ctypes
import errno
import faulthandler
import importlib.util
import os
import resource
import signal
import socket
import struct
import sys
import weakref
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple, Protocol

from ._call_site import PACKAGE
from ._signals import reraise_if_from_handler

pid = os.getpid()
"""For the path of every call. Where the kernel guards against Spectre, a system call slows the code after it."""

_CREDENTIALS = struct.Struct("iII")  # the process, the user and the group


class _Closable(Protocol):
    def close(self) -> None: ...


_not_inherited: weakref.WeakSet[_Closable] = weakref.WeakSet()
close_in_children = _not_inherited.add


def namespace() -> str | None:
    """Equal between processes that can see each other by their pids. None if /proc cannot tell."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):  # or else it is another namespace's /proc
            return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError as error:
        reraise_if_from_handler(error)
    return None


def has_ended(other: int) -> bool:
    """For a pid of this namespace. It may wrongly say no, but never yes."""
    import psutil

    try:
        os.kill(other, 0)
        return bool(psutil.Process(other).status() == psutil.STATUS_ZOMBIE)
    except (PermissionError, psutil.Error):  # /proc may hide another user's process
        return False
    except ProcessLookupError:
        return True


def is_stopped(other: int) -> bool:
    """By a signal or by a debugger."""
    import psutil

    try:
        return psutil.Process(other).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


class Peer(NamedTuple):
    pid: int  # 0 if this process cannot see it
    is_same_user: bool


def peer_of(connection: socket.socket) -> Peer:
    """Who is at the other end of a Unix socket, according to the kernel. Any user may use an abstract one."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process, user, _ = _CREDENTIALS.unpack(credentials)
    return Peer(process, user == os.geteuid())


def _after_fork() -> None:
    global pid
    pid = os.getpid()
    for each in _not_inherited:
        each.close()


os.register_at_fork(after_in_child=_after_fork)


_LEFT_FOR_THE_PROGRAM = 256


def reserve_descriptors(needed: int, purpose: str, wanted: int = 0) -> str:
    """Raise the soft limit if that many more descriptors, and those that are only `wanted`, would come close to it.

    Gloo and torch's store hang or abort if they run out.
    Returns "" if the needed ones can be opened, and otherwise the reason, to follow "rank N".
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        total = needed + len(os.listdir("/proc/self/fd"))
    except OSError as error:
        reraise_if_from_handler(error)
        total = needed + (soft if error.errno == errno.EMFILE else 0)  # otherwise /proc is closed
    if total + wanted + _LEFT_FOR_THE_PROGRAM > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * total + _LEFT_FOR_THE_PROGRAM, hard), hard))
    if total <= hard or not needed:
        return ""
    return (
        f"cannot open the {needed} file descriptors that {purpose} needs: it has {total - needed} open, and its hard "
        f"limit is {hard}; raise `ulimit -n`, or close files and free groups that are no longer used"
    )


def is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return spec is not None and not _is_ours(spec)


def is_imported(module: str) -> bool:
    found = sys.modules.get(module)
    return found is not None and not _is_ours(found.__spec__)


def _is_ours(spec: ModuleSpec | None) -> bool:
    """What `rankgroup run` imports under the name `horovod` does not count as that library."""
    return spec is not None and (spec.origin or "").startswith(PACKAGE)


def delay_aborts() -> None:
    """Let the other threads run for six seconds after one has called `abort`, unless something else handles that."""
    if signal.getsignal(signal.SIGABRT) is signal.SIG_DFL and not faulthandler.is_enabled():
        libc = ctypes.CDLL(None)
        # The handler has to be C code that is safe at any point. Its argument is the signal's number, which is 6.
        libc.sysv_signal(signal.SIGABRT, libc.sleep)
