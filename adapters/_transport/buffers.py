"""Treating several contiguous tensors, of any shapes and dtypes, as one sequence of bytes."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch

from .._cache import Cache
from .devices import running_module
from .interface import CPU, EMPTY

Parts: TypeAlias = Sequence[torch.Tensor]

# Longer copies go through torch, which releases the GIL.
_LONGEST_COPY_WITH_GIL = 1 << 20

_HUGE = 4 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = ctypes.CDLL(None)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, on huge pages if it is large. With small pages, the page faults can outlast the transfer."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= _HUGE and tensor.is_cpu and _HUGE_PAGES is not None:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(
            ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped), _HUGE_PAGES
        )
    return tensor


def _pinned(size: int) -> torch.Tensor:
    """For staging an accelerator's data. torch caches these."""
    return torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)


def length(parts: Parts) -> int:
    total = 0
    for part in parts:
        total += part.nbytes
    return total


def flat(part: torch.Tensor) -> torch.Tensor:
    # view(-1) would leave a one-element tensor its old stride, and torch would then refuse to view it as bytes.
    return part if part.stride() == (1,) else part.as_strided((part.numel(),), (1,))


def as_bytes(part: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view. Autograd does not see writes to it."""
    return flat(part) if part.dtype is torch.uint8 else flat(part.data).view(torch.uint8)


class _ArrayTypes(Cache[Any]):
    """ctypes arrays by length. A tensor has no buffer interface, and `.numpy()` forbids resizing it afterwards."""

    def __missing__(self, length: int) -> Any:
        return self.put(length, ctypes.c_char * length, 4096)


_array_types = _ArrayTypes()


def memory_of(part: torch.Tensor) -> memoryview:
    """The bytes of a CPU tensor. The view does not keep the tensor alive, so use it at once."""
    return memoryview(_array_types[part.nbytes].from_address(part.data_ptr())).cast("B")


def from_bytes(data: bytearray | memoryview) -> torch.Tensor:
    """A uint8 tensor that shares the memory of `data`."""
    return torch.frombuffer(data, dtype=torch.uint8) if len(data) else EMPTY


def chunks(parts: Parts, size: int) -> Iterator[list[torch.Tensor]]:
    """Cut the sequence into chunks of `size` bytes. The last one may be shorter."""
    chunk: list[torch.Tensor] = []
    room = size
    for part in parts:
        left = part.nbytes
        while left > room:
            part = as_bytes(part)
            yield [*chunk, part[:room]] if room else chunk
            chunk, part, left, room = [], part[room:], left - room, size
        if left:
            chunk.append(part)
            room -= left
    if chunk:
        yield chunk


class Scratch:
    """A buffer that is reused for successive chunks. Allocating one per chunk grows the heap by several chunks."""

    def __init__(self, device: torch.device, *, for_accelerator: bool = False) -> None:
        self.device = device
        self._is_pinned = for_accelerator and device == CPU and running_module() is not None
        self._bytes = EMPTY

    def take(self, size: int) -> torch.Tensor:
        if self._bytes is EMPTY or self._bytes.nbytes < size:
            self._bytes = _pinned(size) if self._is_pinned else allocate([size], torch.uint8, self.device)
        return self._bytes if self._bytes.nbytes == size else self._bytes[:size]


def buffer_for(parts: Parts, device: torch.device, scratch: Scratch | None = None) -> torch.Tensor:
    """One byte buffer on `device`, as long as the sequence: a lone part's own memory, or else uninitialised."""
    if len(parts) == 1 and parts[0].device == device:
        return as_bytes(parts[0])
    if parts and not parts[0].is_cpu and device == CPU:
        return _pinned(length(parts))
    if scratch:
        return scratch.take(length(parts))
    return allocate([length(parts)], torch.uint8, device) if parts or device != CPU else EMPTY


def joined(parts: Parts) -> torch.Tensor | None:
    """The sequence as one byte view, if its parts follow each other in one storage."""
    first = parts[0]
    storage, address = first.untyped_storage().data_ptr(), first.data_ptr()
    for part in parts:
        if part.data_ptr() != address or part.untyped_storage().data_ptr() != storage:
            return None
        address += part.nbytes
    return as_bytes(first).as_strided((length(parts),), (1,))


def packed(parts: Parts, device: torch.device) -> torch.Tensor:
    """Like `buffer_for`, but filled with the sequence's bytes."""
    buffer = buffer_for(parts, device)
    pack(parts, buffer)
    return buffer


def pack(parts: Parts, buffer: torch.Tensor) -> None:
    """Copy the sequence into `buffer`, which has the same length."""
    _copy(parts, buffer, into_buffer=True)


def unpack(buffer: torch.Tensor, parts: Parts) -> None:
    """Copy `buffer` into the sequence, which has the same length."""
    _copy(parts, buffer, into_buffer=False)


def copy(source: torch.Tensor, sink: torch.Tensor) -> None:
    """Between two parts of the same length."""
    size = source.nbytes
    if size == sink.nbytes <= _LONGEST_COPY_WITH_GIL and source.is_cpu and sink.is_cpu:
        view = _array_types[size].from_address
        view(sink.data_ptr()).raw = view(source.data_ptr())
    else:
        pack([source], sink)


def append(data: bytearray, parts: Parts) -> None:
    """Add the bytes of CPU tensors to the end of `data`."""
    for part in parts:
        data += _array_types[part.nbytes].from_address(part.data_ptr())


def fill(parts: Parts, data: memoryview) -> None:
    """Overwrite CPU tensors from the start of `data`. Raises `ValueError` if that is too short."""
    start = 0
    for part in parts:
        end = start + (size := part.nbytes)
        if end > len(data):
            raise ValueError(f"{len(data)} bytes cannot fill {length(parts)}")
        _array_types[size].from_address(part.data_ptr()).raw = data[start:end]
        start = end


def _copy(parts: Parts, buffer: torch.Tensor, *, into_buffer: bool) -> None:
    if length(parts) != buffer.nbytes:
        raise ValueError(f"{buffer.nbytes} bytes do not match {length(parts)}")
    if len(parts) == 1 and parts[0].data_ptr() == buffer.data_ptr():
        return  # the buffer is that part's own memory
    if not (buffer.is_cpu and (not parts or parts[0].is_cpu)):
        _copy_with_accelerator(parts, as_bytes(buffer), into_buffer=into_buffer)
        return
    start = 0
    for part in parts:
        size = part.nbytes
        if part.is_cpu and size <= _LONGEST_COPY_WITH_GIL:
            view = _array_types[size].from_address
            in_buffer, own = view(buffer.data_ptr() + start), view(part.data_ptr())
            sink, source = (in_buffer, own) if into_buffer else (own, in_buffer)
            sink.raw = source
        else:
            window = as_bytes(buffer)[start : start + size]
            window.copy_(as_bytes(part)) if into_buffer else as_bytes(part).copy_(window)
        start += size


def _copy_with_accelerator(parts: Parts, buffer: torch.Tensor, *, into_buffer: bool) -> None:
    """Many parts take one kernel. They cross to or from the host together, so that the CPU waits only once."""
    views = [*map(as_bytes, parts)]
    sizes, homes = [*map(len, views)], {view.device for view in views}
    if len(views) == 1 or len(homes) != 1:
        for view, window in zip(views, buffer.split_with_sizes(sizes), strict=True):
            window.copy_(view) if into_buffer else view.copy_(window)
    elif not into_buffer:
        torch.split_with_sizes_copy(buffer.to(views[0].device), sizes, out=views)
    elif buffer.device in homes:
        torch.cat(views, out=buffer)
    else:
        buffer.copy_(torch.cat(views))
