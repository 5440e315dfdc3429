"""The tensors that a call is to fill, as contiguous memory that is safe to overwrite piece by piece."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter

import msgspec
import torch

from .._errors import OutputError
from .._transport.buffers import Parts, as_bytes
from . import tensors

_nbytes = attrgetter("nbytes")


def misfit(output: torch.Tensor, result: str) -> OutputError:
    return OutputError(f"the output is {tensors.describe(output)}, but the result is {result}")


class Outputs(msgspec.Struct):
    """Call `load` when the call's turn has come, write into its result, and then call `write_back`."""

    given: Parts
    loaded: Parts = ()
    copied: Sequence[int] = ()  # the indices of those that `load` has replaced by copies
    _spans: list[tuple[int, int]] | None = None  # their addresses, from start to end

    def load(self) -> Parts:
        """The given tensors, with copies in place of those that cannot be written directly.

        Copies must not be made earlier: an async call before this one may still be writing to the tensors.
        """
        given = self.loaded = self.given
        if len(given) == 1 and (lone := given[0]).is_contiguous() and not (lone.is_conj() or lone.is_neg()):
            return given
        are_dense = all(map(tensors.is_dense, given))
        overlapping = _overlapping(given, map(_nbytes if are_dense else _extent, given))
        if overlapping or not are_dense:
            self.copied = [i for i, each in enumerate(given) if i in overlapping or not tensors.is_dense(each)]
            self.loaded = loaded = list(given)
            for index in self.copied:
                loaded[index] = _copy(given[index])
        return self.loaded

    def writable(self) -> AbstractContextManager[object]:
        """Inference tensors can be written only in inference mode, which a worker thread does not inherit."""
        written = [*self.given, *self.loaded] if self.copied else self.given
        return torch.inference_mode() if any(map(torch.Tensor.is_inference, written)) else nullcontext()

    def write_back(self) -> None:
        with self.writable():
            for index in self.copied:
                _assign(self.given[index].data, self.loaded[index])

    def unaliased(self, source: torch.Tensor, own: torch.Tensor | None = None) -> torch.Tensor:
        """`source`, or a copy if filling the loaded tensors could change it before it has been sent.

        `own` is the one that is made from this very source. It may have exactly the same memory.
        """
        start = source.data_ptr()
        if own is not None and (own.data_ptr(), own.nbytes) == (start, source.nbytes) and tensors.is_dense(source):
            return source
        if self._spans is None:
            self._spans = sorted(
                (each.data_ptr(), each.data_ptr() + each.nbytes) for each in self.loaded if each.nbytes
            )
        # They do not overlap each other, so only the last that starts before the source's end can reach into it.
        before = bisect_left(self._spans, (start + _extent(source), 0))
        return _copy(source) if before and self._spans[before - 1][1] > start else source


def _extent(tensor: torch.Tensor) -> int:
    """The number of bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + steps) * tensor.itemsize


def _overlapping(candidates: Sequence[torch.Tensor], extents: Iterable[int]) -> set[int]:
    """The indices of those that may share memory with another. That memory would otherwise be reduced twice."""
    found: set[int] = set()
    reach, furthest = 0, -1
    spans = zip(map(torch.Tensor.data_ptr, candidates), extents, range(len(candidates)), strict=True)
    for start, size, index in sorted(spans):
        if start < reach:
            found |= {index, furthest}
        if start + size > reach:
            reach, furthest = start + size, index
    return found


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensors.is_dense(tensor) else tensors.dense(tensor)


def _assign(target: torch.Tensor, source: torch.Tensor) -> None:
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    target[once].copy_(source[once])
    repeats = 0 in target.stride() or _extent(target) < target.nbytes
    if repeats and not torch.equal(as_bytes(tensors.dense(target)), as_bytes(source)):
        raise ValueError(
            f"the elements of this {tensors.describe(target)} share memory (it is expanded or unfolded), "
            "and the result differs between them; pass a .clone(), or use the form without the underscore"
        )
