"""The memory that the members on one host share.

It is a `memfd`: it has no name, does not count against the size of /dev/shm, takes pages only where it is touched, and
goes with the last process that holds it.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable, Sequence

from .. import _process

BYTES_PER_RANK = 7 << 20

_CLOSE_ON_EXEC = 1

# The `mmap` module keeps a second descriptor, which a forked child could not close. Many Pythons lack `memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Segment:
    """It stays mapped for as long as any view of it exists, so a late reader cannot crash the process.

    Each member locks one byte of the file. The kernel releases that lock however the process ends, and a forked child
    does not inherit it. So the lock tells whether a member is still there, across PID namespaces too.
    """

    def __init__(self, descriptor: int, ranks: Sequence[int], rank: int) -> None:
        """Takes over the descriptor. `ranks` are the world ranks of the members on this host."""
        self._close_descriptor = _when_collected(self, os.close, descriptor)
        _process.close_in_children(self)
        self.descriptor, self.ranks, self.own = descriptor, ranks, ranks.index(rank)
        self._memory = memoryview(b"")

    @classmethod
    def create(cls, ranks: Sequence[int], rank: int) -> Segment:
        segment = cls(_checked(_libc.memfd_create(b"rankgroup", _CLOSE_ON_EXEC)), ranks, rank)
        os.fchmod(segment.descriptor, 0o600)
        os.ftruncate(segment.descriptor, len(ranks) * BYTES_PER_RANK)
        return segment

    def map(self) -> None:
        size, access = len(self.ranks) * BYTES_PER_RANK, mmap.PROT_READ | mmap.PROT_WRITE
        address = _checked(_libc.mmap(None, size, access, mmap.MAP_SHARED, self.descriptor, 0))
        _libc.madvise(address, size, mmap.MADV_DONTFORK)
        mapping = (ctypes.c_char * size).from_address(address)
        _when_collected(mapping, _unmap, address, size, os.getpid())
        self._memory = memoryview(mapping).cast("B")
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.own)

    def part_of(self, member: int) -> memoryview:
        return self._memory[member * BYTES_PER_RANK : (member + 1) * BYTES_PER_RANK]

    def has_left(self, member: int) -> bool:
        """Whether its process has ended, or has closed the segment."""
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, member)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        self._close_descriptor()
        self._memory = memoryview(b"")


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _when_collected(owner: object, release: Callable[..., None], *arguments: int) -> Callable[[], object]:
    finalizer = weakref.finalize(owner, release, *arguments)
    finalizer.atexit = False  # pending calls still run during exit
    return finalizer


def _unmap(address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child may have something else at this address
        _libc.munmap(address, size)
