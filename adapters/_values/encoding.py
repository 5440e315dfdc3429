"""Any value as a JSON header and raw buffers.

The header is `[tree, buffers, tracked]`. Each buffer is `[kind, dtype, shape]`, where the kind is a torch device type,
"array" or "scalar" (NumPy), or "bytes". `tracked` holds the indices of the buffers that require grad. In the tree,
None, bools, finite floats, short strings, small ints and str-keyed dicts of strings and numbers are plain JSON.
Anything else is a list that starts with a tag. The items of a long container are a column (see `columns`).

If the value holds any other kind of object, the whole tree is one pickle (see `pickling`).
"""

from __future__ import annotations

import math
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
import torch

from .._collectives import tensors, transforms
from .._collectives.message import NO_PAYLOAD, Message, Payload
from .._errors import summarize
from .._signals import reraise_if_from_handler
from . import arrays, columns, pickling
from .nest import MAX_DEPTH

_LONGEST_INLINE_STRING = 4096

_NAMES = frozenset([str])
_LITERALS = frozenset([str, int, float, bool])
_CONTAINERS = frozenset([list, tuple, dict])
_KEPT_ONE = frozenset([OrderedDict, str, np.str_, bytes, bytearray, np.bytes_])
_PICKLE = object()
_find_surrogate = re.compile("[\ud800-\udfff]").search


class Encoded(msgspec.Struct):
    """A value that has been checked and described. Its tensors have not been read yet."""

    header: bytes
    tensors: Sequence[torch.Tensor]  # one for each buffer
    specs: Sequence[Sequence[Any]]  # each buffer's kind, dtype and shape, as in the header
    tracked: Sequence[torch.Tensor]  # those that the header marks as requiring grad
    local_classes: Mapping[str, type]  # the dataclasses and named tuples in it that pickle cannot find by name
    indices: Mapping[int, int]  # the buffer of each tensor and array, by its id

    def message(self) -> Message:
        """This may copy tensors, so call it only once earlier calls have written to them."""
        return Message(self.header, Payload.of(map(tensors.resolved, self.tensors)) if self.tensors else NO_PAYLOAD)


NOTHING = Encoded(b"", (), (), (), {}, {})
"""What a member sends where it has no value to send."""


def encode(value: Any, *, allow_pickle: bool, track: bool = False, open_objects: bool = False) -> Encoded:
    """Raises `TypeError` for what cannot be sent. With `track`, the header says which tensors require grad.

    A Parameter that is only a leaf of the value arrives as a tensor. `open_objects` says what `Nest` takes for leaves.
    """
    if type(value) is dict and len(value) < columns.MANY and (text := _as_json_object(value)):
        return Encoded(b"[%b,[],[]]" % text, (), (), (), NOTHING.local_classes, NOTHING.indices)
    encoder = _Encoder()
    try:
        tree = encoder.node(value, 0)
    except _NeedsPickleError as reason:
        if not allow_pickle:
            raise TypeError(
                f"{reason} can be sent only as a pickle, and allow_pickle is False; "
                "use tensors, arrays, numbers, strings, bytes, None, dicts, lists and tuples"
            ) from None
        tree = _PICKLE
    if tree is _PICKLE:  # outside the handler, whose traceback keeps the first attempt's buffers alive
        encoder = _Encoder()
        tree = encoder.pickled(value, open_objects)
    tracked = encoder.tracked if track else {}
    header = _to_json([tree, encoder.specs, [*tracked]])
    return Encoded(header, encoder.tensors, encoder.specs, [*tracked.values()], encoder.local_classes, encoder.indices)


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


class _NeedsPickleError(Exception):
    """Its text says what does."""


class _Encoder:
    def __init__(self) -> None:
        self.specs: list[Sequence[Any]] = []
        self.tensors: list[torch.Tensor] = []
        self.local_classes: dict[str, type] = {}
        self.tracked: dict[int, torch.Tensor] = {}
        self.indices: dict[int, int] = {}
        self._numbers: dict[int, int] = {}  # of the objects that `_once` has written, by id
        self._seen: list[object] = []  # so that no id in those two is reused

    def node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str and len(value) <= _LONGEST_INLINE_STRING and (value.isascii() or not _find_surrogate(value)):
            return value
        if kind is float:
            return value if math.isfinite(value) else ["float", value.hex()]
        if kind is int:
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if value is None or kind is bool:
            return value
        if kind in _CONTAINERS:
            return self._container(value, depth)
        if kind in _KEPT_ONE:
            return self._once(value, depth)
        if (index := self.buffer(value)) is not None:
            return ["buffer", index]
        if kind is complex:
            return ["complex", value.real.hex(), value.imag.hex()]
        raise _NeedsPickleError(f"a {kind.__name__}")

    def inside(self, depth: int) -> int:
        """The depth of the items of a container that lies at `depth`."""
        if depth >= MAX_DEPTH:
            raise _NeedsPickleError(f"a value that holds itself, or is nested more than {MAX_DEPTH} deep,")
        return depth + 1

    def buffer(self, leaf: Any) -> int | None:
        """The index of a tensor's or array's buffer; None for anything else. One that appears twice is sent once."""
        if id(leaf) in self.indices:
            return self.indices[id(leaf)]
        if isinstance(leaf, torch.Tensor):
            tensor = tensors.checked(leaf)
            index = self._add(tensors.spec(tensor), tensor)
            if transforms.requires_grad(leaf):
                self.tracked[index] = leaf
        elif arrays.is_numpy(leaf):
            kind = "scalar" if isinstance(leaf, np.generic) else "array"
            index = self._add([kind, arrays.dtype_to_text(leaf.dtype), leaf.shape], arrays.as_bytes(leaf))
        else:
            return None
        self.indices[id(leaf)] = index
        self._seen.append(leaf)
        return index

    def pickled(self, value: Any, open_objects: bool) -> list[Any]:
        try:
            data, self.local_classes = pickling.dump(value, self.buffer, open_objects)
        except MemoryError:
            raise
        except Exception as error:
            reraise_if_from_handler(error)
            what = f"this {type(value).__name__}"
            raise TypeError(f"{what} cannot be pickled, so it cannot be sent ({summarize(error)})") from error
        return ["pickle", self.add_bytes(data)]

    def add_bytes(self, data: bytes) -> int:
        return self._add(["bytes", "|u1", [len(data)]], arrays.from_bytes(data))

    def _container(self, value: Any, depth: int) -> Any:
        kind, depth = type(value), self.inside(depth)
        if kind is dict and len(value) < columns.MANY and (text := _as_json_object(value)):
            return msgspec.Raw(text)
        items = value if kind is list or kind is tuple else [*chain.from_iterable(value.items())]
        if kind is OrderedDict:
            items.append(vars(value))  # a state dict keeps its version numbers in an attribute
        if len(items) < columns.MANY:
            return [kind.__name__, *map(self.node, items, repeat(depth))]
        return ["long", kind.__name__, columns.write(self, items, depth)]

    def _once(self, value: Any, depth: int) -> list[Any]:
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if type(value) is OrderedDict:
            node = self._container(value, depth)
        else:
            # A bytearray is copied, because resizing it would free memory that is being sent.
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            node = [type(value).__name__, self.add_bytes(data if type(data) is bytes else bytes(memoryview(data)))]
        self._numbers[id(value)] = number = len(self._numbers)
        self._seen.append(value)
        return ["once", number, node]

    def _add(self, spec: Sequence[Any], data: torch.Tensor) -> int:
        self.tensors.append(data)
        self.specs.append(spec)
        return len(self.specs) - 1
