"""Treating several tensors, of any shapes, strides and dtypes, as one sequence of bytes.

A tensor's bytes are its elements in row-major order, so ranks cut the sequence alike whatever their strides. No tensor
may have its conjugate or negative bit set. `flat`, `as_bytes` and `memory_of` take contiguous tensors only.
"""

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

ALIGNMENT = 16  # the widest dtype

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
        start, end = 0, part.nbytes
        while end - start > room:
            yield [*chunk, *_byte_range(part, start, start + room)]
            start += room
            chunk, room = [], size
        if start < end:
            chunk += _byte_range(part, start, end) if start else [part]
            room -= end - start
    if chunk:
        yield chunk


def _byte_range(part: torch.Tensor, start: int, end: int) -> list[torch.Tensor]:
    """Views that hold these of its bytes."""
    if start == end:
        return []
    if part.is_contiguous():
        return [as_bytes(part)[start:end]]
    if start % part.itemsize or end % part.itemsize:
        part = _with_byte_dim(part)
    return _element_range(part.data, start // part.itemsize, end // part.itemsize)


def _element_range(part: torch.Tensor, start: int, end: int) -> list[torch.Tensor]:
    """The end of one row, some whole rows, and the start of another."""
    row = part.numel() // len(part)
    first, skipped = divmod(start, row)
    last, rest = divmod(end, row)
    if first == last:
        return _element_range(part[first], skipped, rest)
    head = _element_range(part[first], skipped, row) if skipped else []
    whole = part[first + 1 if skipped else first : last]
    tail = _element_range(part[last], 0, rest) if rest else []
    return [*head, whole, *tail] if len(whole) else [*head, *tail]


def _with_byte_dim(part: torch.Tensor) -> torch.Tensor:
    return part.data.unsqueeze(-1).view(torch.uint8)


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
    if len(parts) == 1 and parts[0].device == device and parts[0].is_contiguous():
        return as_bytes(parts[0])
    if parts and not parts[0].is_cpu and device == CPU:
        return _pinned(length(parts))
    if scratch and parts:
        return scratch.take(length(parts))
    return allocate([length(parts)], torch.uint8, device) if parts or device != CPU else EMPTY


def joined(parts: Parts) -> torch.Tensor | None:
    """The sequence as one byte view, if its parts follow each other in one storage."""
    first = parts[0]
    storage, address = first.untyped_storage().data_ptr(), first.data_ptr()
    for part in parts:
        if part.data_ptr() != address or part.untyped_storage().data_ptr() != storage or not part.is_contiguous():
            return None
        address += part.nbytes
    return as_bytes(first).as_strided((length(parts),), (1,))


def packed(parts: Parts, device: torch.device, scratch: Scratch | None = None) -> torch.Tensor:
    """Like `buffer_for`, but filled with the sequence's bytes."""
    buffer = buffer_for(parts, device, scratch)
    pack(parts, buffer)
    return buffer


def pack(parts: Parts, buffer: torch.Tensor) -> None:
    """Copy the sequence into `buffer`, which has the same length."""
    _copy(parts, buffer, into_buffer=True)


def unpack(buffer: torch.Tensor, parts: Parts) -> None:
    """Copy `buffer` into the sequence, which has the same length."""
    _copy(parts, buffer, into_buffer=False)


def copy(source: torch.Tensor, sink: torch.Tensor) -> None:
    """Between two parts of the same length. If neither is contiguous, they must have one dtype and shape."""
    size = source.nbytes
    if not sink.is_contiguous():
        unpack(source, [sink]) if source.is_contiguous() else sink.data.copy_(source.data)
    elif size == sink.nbytes <= _LONGEST_COPY_WITH_GIL and source.is_cpu and sink.is_cpu and source.is_contiguous():
        view = _array_types[size].from_address
        view(sink.data_ptr()).raw = view(source.data_ptr())
    else:
        pack([source], sink)


def append(data: bytearray, parts: Parts) -> None:
    """Add the bytes of CPU tensors to the end of `data`."""
    for part in parts:
        dense = part if part.is_contiguous() else part.data.contiguous()
        data += _array_types[dense.nbytes].from_address(dense.data_ptr())


def fill(parts: Parts, data: memoryview) -> None:
    """Overwrite CPU tensors from the start of `data`. Raises `ValueError` if that is too short."""
    start = 0
    for part in parts:
        end = start + (size := part.nbytes)
        if end > len(data):
            raise ValueError(f"{len(data)} bytes cannot fill {length(parts)}")
        if part.is_contiguous():
            _array_types[size].from_address(part.data_ptr()).raw = data[start:end]
        else:
            unpack(from_bytes(data[start:end]), [part])
        start = end


def _copy(parts: Parts, buffer: torch.Tensor, *, into_buffer: bool) -> None:
    if length(parts) != buffer.nbytes:
        raise ValueError(f"{buffer.nbytes} bytes do not match {length(parts)}")
    if len(parts) == 1 and parts[0].data_ptr() == buffer.data_ptr() and parts[0].is_contiguous():
        return  # the buffer is that part's own memory
    is_on_host = buffer.is_cpu and (not parts or parts[0].is_cpu)
    if not is_on_host and all(part.is_contiguous() for part in parts):
        _copy_with_accelerator(parts, as_bytes(buffer), into_buffer=into_buffer)
        return
    start = 0
    for part in parts:
        size = part.nbytes
        if is_on_host and part.is_cpu and size <= _LONGEST_COPY_WITH_GIL and part.is_contiguous():
            view = _array_types[size].from_address
            in_buffer, own = view(buffer.data_ptr() + start), view(part.data_ptr())
            sink, source = (in_buffer, own) if into_buffer else (own, in_buffer)
            sink.raw = source
        else:
            window, view = _alike(as_bytes(buffer)[start : start + size], part)
            window.copy_(view) if into_buffer else view.copy_(window)
        start += size


def _alike(window: torch.Tensor, part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of some bytes and of a part, with one dtype and shape."""
    if part.is_contiguous():
        return window, as_bytes(part)
    is_aligned = window.storage_offset() % part.itemsize == 0 and window.data_ptr() % part.itemsize == 0
    view = part.data if is_aligned else _with_byte_dim(part)  # whole elements are copied much faster
    return window.view(view.dtype).view(view.shape), view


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


ROW_CAPACITY = 64 << 10

_MAX_SHAPES = 32

Rows = tuple[list[memoryview], list[torch.Tensor]]
"""Each row as bytes, and as a flat tensor."""


class RowBuffer(dict[tuple[torch.dtype, int, int], Rows]):
    """Scratch rows for small reductions. Making and destroying tensors would take longer than the arithmetic on them.

    `self[dtype, bytes per row, number of rows]` gives views of one buffer, which all shapes share.
    """

    _memory = memoryview(b"")

    def __missing__(self, key: tuple[torch.dtype, int, int]) -> Rows:
        dtype, size, count = key
        if len(self) >= _MAX_SHAPES:
            self.clear()
        self._memory = self._memory or memoryview(bytearray(ROW_CAPACITY))
        memories = [self._memory[start : start + size] for start in range(0, size * count, size)]
        with torch.inference_mode(False):  # or a later call outside that mode could not write to them
            self[key] = memories, [torch.frombuffer(memory, dtype=dtype) for memory in memories]
        return self[key]
