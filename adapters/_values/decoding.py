"""From a header that `encoding` wrote to empty buffers, and from the filled buffers to the value."""

import math
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, repeat
from typing import Any

import msgspec
import numpy as np
import torch

from .._collectives import tensors
from .._collectives.message import NO_PAYLOAD, Payload
from .._errors import MalformedError, OutOfMemoryError, summarize
from .._signals import reraise_if_from_handler
from .._transport import buffers, devices
from .._transport.interface import CPU
from . import arrays, pickling
from .nest import MAX_DEPTH

_NUMPY_KINDS = ("array", "scalar", "bytes")
_CONTAINERS = ("dict", "list", "tuple", "OrderedDict")
_TYPES: dict[str, Any] = {t.__name__: t for t in (dict, list, tuple, str, np.str_, bytes, bytearray, np.bytes_)}

# NumPy, torch and Python each have their own ways to reject what a header asks for.
_REJECTIONS = (ArithmeticError, LookupError, RuntimeError, SyntaxError, TypeError, ValueError, msgspec.DecodeError)

_parse = msgspec.json.Decoder(tuple[Any, list[tuple[str, str, list[int]]], list[int]]).decode
_unpack_literals = msgspec.msgpack.Decoder(list[bool | int | float | str | None]).decode
_unpack_blobs = msgspec.msgpack.Decoder(list[bytes]).decode


class Decoder:
    """Call `allocate`, fill `payload`, and then call `value`. Each leaf owns its memory, so none keeps another alive.

    It raises `MalformedError` for a header that `encoding` cannot have written.
    """

    payload = NO_PAYLOAD
    tracked: Sequence[torch.Tensor] = ()  # the received tensors whose originals require grad

    def __init__(self, header: bytes) -> None:
        self._buffers: list[Any] = []
        try:
            self._tree, self.specs, self._tracked = _parse(header)
        except msgspec.ValidationError as error:
            raise _malformed(str(error)) from None
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise _malformed(f"it is not valid JSON ({error})") from None

    def allocate(
        self,
        max_bytes: float = math.inf,
        accelerator: Callable[[], torch.device] = lambda: CPU,
        into: Mapping[int, tuple[Any, torch.Tensor]] = {},
    ) -> None:
        """It allocates nothing if the payload would exceed `max_bytes`.

        `into` has tensors or arrays to use as some of the buffers, by index, each with its memory as a tensor.
        """
        self.payload = Payload([], [])
        for index, (kind, dtype, shape) in enumerate(self._read_specs(max_bytes)):
            buffer, memory = into.get(index, (None, None))
            if buffer is None:
                buffer = allocate_buffer(kind, dtype, shape, accelerator)
            elif kind == "bytes" or buffer.dtype != dtype or list(buffer.shape) != shape:
                raise _malformed("it describes another buffer than its sender has announced")
            self._buffers.append(buffer)
            if memory is not None:
                (self.payload.host if memory.is_cpu else self.payload.device).append(memory)
            elif kind == "bytes":
                self.payload.host.append((arrays.from_bytes if type(buffer) is bytes else buffers.from_bytes)(buffer))
            elif kind in _NUMPY_KINDS:
                self.payload.host.append(_checked(arrays.as_bytes, buffer))
            else:
                (self.payload.host if kind == "cpu" else self.payload.device).append(buffer)
        self.tracked = [*map(self._leaf, self._tracked)]
        if not all(map(tensors.is_differentiable, self.tracked)):
            raise _malformed("it asks for a gradient where there can be none")

    def spec(self, index: int) -> tuple[str, Any, list[int]]:
        """A buffer's kind, torch or NumPy dtype, and shape."""
        kind, dtype, shape = _checked(self.specs.__getitem__, index)
        return kind, _checked(_read_dtype, kind, dtype), shape

    def differentiable(self) -> list[torch.Tensor]:
        return list(filter(tensors.is_differentiable, self._buffers))

    def value(self, allow_pickle: bool, local_classes: Mapping[str, type]) -> Any:
        """`local_classes` are this rank's versions of classes that the sender defined inside a function."""
        if type(self._tree) is not list:
            return self._tree
        match self._tree:
            case ["buffer", index] if type(index) is int:  # a lone tensor or array
                return self._leaf(index)
            case ["pickle", int(index)]:
                pickled = self._bytes_at(index)
                if not allow_pickle:
                    raise TypeError("a member sent a pickled object, and allow_pickle is False on this rank")
                return pickling.load(pickled, self._leaf, local_classes)
        self._built: dict[int, Any] = {}
        return _checked(self._build, self._tree, 0)

    def _build(self, node: Any, depth: int) -> Any:
        if type(node) is not list:
            return node
        if node and node[0] in _CONTAINERS:
            return _container(node[0], self._items(node[1:], _inside(depth)))
        match node:
            case ["buffer", index] if type(index) is int:
                return self._leaf(index)
            case ["long", tag, column] if tag in _CONTAINERS:
                return _container(tag, self._column(column, _inside(depth)))
            # A tuple is never shared: a chain of them could be nested without limit.
            case ["once", int(number), first] if not isinstance(built := self._build(first, depth), tuple):
                return self._built.setdefault(number, built)
            case ["again", int(number)]:
                return self._built[number]
            case ["str" | "str_" as tag, int(index)]:
                return _TYPES[tag](self._bytes_at(index).decode(errors="surrogatepass"))
            case ["bytes" | "bytearray" | "bytes_" as tag, int(index)]:
                return _TYPES[tag](bytes(self._bytes_at(index)))
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["float", str(digits)]:
                return float.fromhex(digits)
            case ["complex", str(real), str(imaginary)]:
                return complex(float.fromhex(real), float.fromhex(imaginary))
        raise ValueError("it has an unknown kind of node")

    def _items(self, nodes: list[Any], depth: int) -> list[Any]:
        return [*map(self._build, nodes, repeat(depth))] if list in map(type, nodes) else nodes

    def _column(self, node: Any, depth: int) -> list[Any]:
        match node:
            case ["items", *items]:
                return self._items(items, depth)
            case ["literals", int(index)]:
                return _unpack_literals(self._bytes_at(index))
            case ["blobs", int(index)]:
                return _unpack_blobs(self._bytes_at(index))
            case ["scalars", int(index)] if _is_row_of_numbers(array := self._leaf(index)):
                return list(array)
            case ["rows", "list" | "tuple" as tag, None, *columns]:
                rows = zip(*[self._column(column, _inside(depth)) for column in columns], strict=True)
                return list(rows if tag == "tuple" else map(list, rows))
            case ["rows", "dict", keys, *columns]:
                return self._dicts(keys, columns, _inside(depth))
            case ["ragged", "list" | "tuple" | "dict" as tag, lengths, column]:
                sizes = self._column(lengths, depth)
                rest = iter(_of_length(self._column(column, _inside(depth)), sum(sizes) * (2 if tag == "dict" else 1)))
                source = zip(rest, rest, strict=True) if tag == "dict" else rest
                return list(map(_TYPES[tag], map(islice, repeat(source), sizes)))
            case ["mixed", choices, *columns]:
                sources = [iter(self._column(column, depth)) for column in columns]
                chosen = self._column(choices, depth)
                return _of_length(list(map(next, map(sources.__getitem__, chosen))), len(chosen))
            case ["repeats", indices, column]:
                return list(map(self._column(column, depth).__getitem__, self._column(indices, depth)))
        raise ValueError("it has an unknown kind of column")

    def _dicts(self, keys: Any, columns: Sequence[Any], depth: int) -> list[Any]:
        template = dict.fromkeys(self._column(keys, depth))
        rows: list[dict[Any, Any]] = []
        for key, node in zip(template, columns, strict=True):
            column = self._column(node, depth)
            rows = rows or [*map(dict.copy, repeat(template, len(column)))]
            deque(map(operator.setitem, rows, repeat(key), _of_length(column, len(rows))), maxlen=0)  # a loop in C
        return rows

    def _bytes_at(self, index: int) -> bytes | bytearray:
        if not 0 <= index < len(self._buffers) or self.specs[index][0] != "bytes":
            raise _malformed(f"it has no bytes {index}")
        data: bytes | bytearray = self._buffers[index]
        return data

    def _read_specs(self, max_bytes: float) -> list[tuple[str, Any, list[int]]]:
        specs = []
        total = 0
        for kind, name, shape in self.specs:
            dtype = (kind not in _NUMPY_KINDS and tensors.DTYPES.get(name)) or _checked(_read_dtype, kind, name)
            if shape and min(shape) < 0:
                raise _malformed("a size is negative")
            total += dtype.itemsize * math.prod(shape)
            specs.append((kind, dtype, shape))
        if total > max_bytes:
            raise _malformed("it describes more bytes than its sender has announced")
        return specs

    def _leaf(self, index: int) -> Any:
        if not 0 <= index < len(self._buffers) or self.specs[index][0] == "bytes":
            raise _malformed(f"it has no tensor or array {index}")
        return self._buffers[index][()] if self.specs[index][0] == "scalar" else self._buffers[index]


def allocate_buffer(kind: str, dtype: Any, shape: Sequence[int], accelerator: Callable[[], torch.device]) -> Any:
    """An uninitialised tensor, array or bytes for what a peer has described."""
    device = CPU if kind == "cpu" or kind in _NUMPY_KINDS else devices.for_received(kind, accelerator)
    try:
        if kind == "bytes":
            size = dtype.itemsize * math.prod(shape)
            return bytes(size) if size > arrays.SHORT else bytearray(size)
        return np.empty(shape, dtype) if kind in _NUMPY_KINDS else buffers.allocate(shape, dtype, device)
    except (MemoryError, *_REJECTIONS) as error:
        reraise_if_from_handler(error)
        size = dtype.itemsize * math.prod(shape)
        # torch reports a failed allocation on the host as a plain RuntimeError, as it does an impossible shape.
        if not size or not isinstance(error, MemoryError | RuntimeError):
            raise _malformed(summarize(error)) from error
        if device != CPU:
            raise  # torch's own error tells how the device's memory is used
        raise OutOfMemoryError(
            f"this rank is out of memory: it cannot allocate {size:,} bytes for what it is receiving. "
            "Free some, or send the value in smaller parts."
        ) from error


def _malformed(reason: str) -> MalformedError:
    return MalformedError(f"a received header is malformed: {reason}")


def _checked(build: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return build(*arguments)
    except MalformedError:
        raise
    except _REJECTIONS as error:
        reraise_if_from_handler(error)
        raise _malformed(summarize(error)) from error


def _read_dtype(kind: str, text: str) -> Any:
    return arrays.dtype_from_text(text) if kind in _NUMPY_KINDS else tensors.DTYPES[text]


def _inside(depth: int) -> int:
    """The depth of the items of a container that lies at `depth`."""
    if depth >= MAX_DEPTH:
        raise _malformed(f"it is nested more than {MAX_DEPTH} deep")
    return depth + 1


def _of_length(column: list[Any], length: int) -> list[Any]:
    if len(column) != length:
        raise ValueError("its columns differ in length")
    return column


def _is_row_of_numbers(array: Any) -> bool:
    return type(array) is np.ndarray and array.ndim == 1 and array.dtype.type in arrays.NUMBERS


def _container(tag: str, items: list[Any]) -> Any:
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    if tag != "OrderedDict":
        return items if tag == "list" else tuple(items)
    ordered = OrderedDict(zip(items[:-1:2], items[1::2], strict=True))
    vars(ordered).update(dict.items(items[-1]))
    return ordered
