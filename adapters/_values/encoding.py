"""Any value as a JSON header and raw buffers.

The header is `[tree, buffers, tracked]`. Each buffer is `[kind, dtype, shape]`, where the kind is a torch device type,
"array" or "scalar" (NumPy), or "bytes". `tracked` holds the indices of the buffers that require grad. In the tree,
None, bools, finite floats, short ASCII strings, small ints and str-keyed dicts of strings and numbers are plain JSON.
Anything else is a list that starts with a tag.
"""

from __future__ import annotations

import dataclasses
import io
import math
import pickle
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
import torch

from .._environment.signals import reraise_if_from_handler
from .._errors.wording import summarize
from .._transport.buffers import from_bytes
from . import arrays, tensors
from .message import NO_PAYLOAD, Message, Payload
from .nest import MAX_DEPTH, leaves_of

_LONGEST_INLINE_STRING = 4096

_NAMES = frozenset([str])
_LITERALS = frozenset([str, int, float, bool])
_CONTAINERS = frozenset([list, tuple, dict, OrderedDict])


class Encoded(msgspec.Struct):
    """A value that has been checked and described. Its tensors have not been read yet."""

    header: bytes
    tensors: Sequence[torch.Tensor]  # one for each buffer
    specs: Sequence[Sequence[Any]]  # each buffer's kind, dtype and shape, as in the header
    tracked: Sequence[torch.Tensor]  # those that the header marks as requiring grad
    local_classes: Mapping[str, type]  # the dataclasses and named tuples in it that pickle cannot find by name

    def message(self) -> Message:
        """This copies tensors that are not contiguous, so call it only once earlier calls have written to them."""
        return Message(self.header, Payload.of(map(tensors.dense, self.tensors)) if self.tensors else NO_PAYLOAD)


NOTHING = Encoded(b"", (), (), (), {})
"""What a member sends where it has no value to send."""


def encode(value: Any, *, allow_pickle: bool, track: bool = False) -> Encoded:
    """Raises `TypeError` for what cannot be sent. With `track`, the header says which tensors require grad."""
    if type(value) is dict and (text := _as_json_object(value)):
        return Encoded(b"[%b,[],[]]" % text, (), (), (), NOTHING.local_classes)
    encoder = _Encoder(allow_pickle)
    try:
        tree = encoder.node(value, 0)
    except _TooDeepError:
        encoder = _Encoder(allow_pickle)
        tree = encoder.pickled(value, f"a value that holds itself, or is nested more than {MAX_DEPTH} deep,")
    tracked = encoder.tracked if track else {}
    header = _to_json([tree, encoder.specs, [*tracked]])
    return Encoded(header, encoder.tensors, encoder.specs, [*tracked.values()], encoder.local_classes)


_to_json = msgspec.json.Encoder().encode


def _as_json_object(value: dict[Any, Any]) -> bytes | None:
    """A fast path for a dict from strings to strings or numbers, such as metrics. None for any other dict."""
    if _NAMES.issuperset(map(type, value)) and _LITERALS.issuperset(map(type, value.values())):
        try:
            text = _to_json(value)
        except ValueError as error:  # a lone surrogate, or an int of thousands of digits
            reraise_if_from_handler(error)
            return None
        if len(text) <= _LONGEST_INLINE_STRING and b"null" not in text:  # NaN and infinities become null
            return text
    return None


def _local_class_name(candidate: object) -> str | None:
    """For a dataclass or named tuple that pickle cannot find, because a function defined it."""
    if not isinstance(candidate, type) or not (dataclasses.is_dataclass(candidate) or hasattr(candidate, "_make")):
        return None
    found: Any = sys.modules.get(candidate.__module__)
    for name in candidate.__qualname__.split("."):
        found = getattr(found, name, None)
    return None if found is candidate else f"{candidate.__module__}.{candidate.__qualname__}"


class _TooDeepError(Exception):
    pass


class _Encoder:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self.specs: list[Sequence[Any]] = []
        self.tensors: list[torch.Tensor] = []
        self.local_classes: dict[str, type] = {}
        self.tracked: dict[int, torch.Tensor] = {}
        self.leaves: set[int] = set()  # the ids of the leaves of containers that are pickled
        self._seen: dict[int, tuple[int, object]] = {}  # by id; the object is kept, so that its id is not reused

    def node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str and value.isascii() and len(value) <= _LONGEST_INLINE_STRING:
            return value
        if kind is float:
            return value if math.isfinite(value) else ["float", value.hex()]
        if kind is int:
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if value is None or kind is bool:
            return value
        if kind in _CONTAINERS:
            return self._container(value, depth)
        if (index := self.buffer(value)) is not None:
            return ["buffer", index]
        if kind is complex:
            return ["complex", value.real.hex(), value.imag.hex()]
        if kind in (str, np.str_):
            return [kind.__name__, self._bytes(value.encode(errors="surrogatepass"))]
        if kind in (bytes, bytearray, np.bytes_):
            return [kind.__name__, self._bytes(value)]
        return self.pickled(value, f"a {kind.__name__}")

    def _container(self, value: Any, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise _TooDeepError
        kind = type(value)
        if kind is dict and (text := _as_json_object(value)):
            return msgspec.Raw(text)
        items = value if kind is list or kind is tuple else chain.from_iterable(value.items())
        if kind is OrderedDict:
            items = [*items, vars(value)]  # a state dict keeps its version numbers in an attribute
        return [kind.__name__, *map(self.node, items, repeat(depth + 1))]

    def buffer(self, leaf: Any) -> int | None:
        """The index of a tensor's or array's buffer; None for anything else. One that appears twice is sent once."""
        if id(leaf) in self._seen:
            return self._seen[id(leaf)][0]
        if isinstance(leaf, torch.Tensor):
            tensor = tensors.checked(leaf)
            index = self._add(tensors.spec(tensor), tensor)
            if leaf.requires_grad:
                self.tracked[index] = leaf
        elif arrays.is_numpy(leaf):
            kind = "scalar" if isinstance(leaf, np.generic) else "array"
            index = self._add([kind, arrays.dtype_to_text(leaf.dtype), leaf.shape], arrays.as_bytes(leaf))
        else:
            return None
        self._seen[id(leaf)] = (index, leaf)
        return index

    def pickled(self, value: Any, what: str) -> list[Any]:
        if not self._allow_pickle:
            raise TypeError(
                f"{what} can be sent only as a pickle, and allow_pickle is False; "
                "use tensors, arrays, numbers, strings, bytes, None, dicts, lists and tuples"
            )
        self.leaves |= set(map(id, leaves_of(value)))
        file = io.BytesIO()
        try:
            _Pickler(file, self).dump(value)
        except Exception as error:
            reraise_if_from_handler(error)
            raise TypeError(f"{what} cannot be pickled, so it cannot be sent ({summarize(error)})") from error
        return ["pickle", self._bytes(file.getbuffer())]

    def _bytes(self, data: bytes | bytearray | memoryview) -> int:
        writable = bytearray(data) if isinstance(data, bytes | bytearray) else data
        return self._add(["bytes", "|u1", [len(data)]], from_bytes(writable))

    def _add(self, spec: Sequence[Any], data: torch.Tensor) -> int:
        self.tensors.append(data)
        self.specs.append(spec)
        return len(self.specs) - 1


class _Pickler(pickle.Pickler):
    """Leaves tensors and arrays out, to travel as buffers."""

    def __init__(self, file: io.BytesIO, encoder: _Encoder) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._encoder = encoder

    def persistent_id(self, obj: Any) -> int | str | None:
        if isinstance(obj, torch.nn.Parameter) and id(obj) not in self._encoder.leaves:
            return None  # a Parameter pickles itself around a plain tensor, so a module's parameters stay Parameters
        if name := _local_class_name(obj):
            self._encoder.local_classes[name] = obj
            return name
        return self._encoder.buffer(obj)
