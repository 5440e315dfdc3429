"""Any value as a JSON header and raw buffers.

The header is `[tree, buffers, tracked]`. Each buffer is `[kind, dtype, shape]`, where the kind is a torch device type,
"array" or "scalar" (NumPy), or "bytes". `tracked` holds the indices of the buffers that require grad. In the tree,
None, bools, finite floats, short strings, small ints and str-keyed dicts of strings and numbers are plain JSON.
Anything else is a list that starts with a tag. If the value holds other kinds of object, the tree is one pickle.

The items of a long container are a column, which needs no Python call for each item. It is split, by type and then by
position or key, until only columns of one simple type are left. Each of those travels as one buffer:

    ["items", *nodes]               a few values, or those that have no faster form
    ["literals", buffer]            None, bools, numbers and strings, as MessagePack
    ["blobs", buffer]               short bytes, as MessagePack
    ["scalars", buffer]             NumPy numbers of one type
    ["rows", tag, keys, *columns]   lists, tuples or dicts that have the same length or keys, with a column for each
    ["ragged", tag, lengths, items] other lists, tuples or dicts
    ["mixed", choices, *columns]    for each value, which of the columns it comes from
    ["repeats", indices, column]    for each value, where it is in a column of distinct objects

An unpickler that refuses classes cannot replace the columns: damaged input can still crash it, or exhaust the memory.
"""

import math
import operator
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain, compress, repeat
from typing import Any

import msgspec
import numpy as np
import torch

from .._collectives import tensors, transforms
from .._collectives.message import NO_PAYLOAD, Message, Payload
from .._errors import summarize
from .._signals import reraise_if_from_handler
from . import arrays, pickling
from .nest import MAX_DEPTH

MANY = 128
"""A container with this many items is long. A buffer costs about as much as this many items in the header."""

_LONGEST_INLINE_STRING = 4096

_NAMES = frozenset([str])
_LITERALS = frozenset([type(None), bool, int, float, str])
_CONTAINERS = frozenset([list, tuple, dict])
_IN_COLUMNS = _LITERALS | _CONTAINERS | arrays.NUMBERS | {bytes}
_KEPT_ONE = frozenset([OrderedDict, str, np.str_, bytes, bytearray, np.bytes_])
_find_surrogate = re.compile("[\ud800-\udfff]").search
_to_json = msgspec.json.Encoder().encode
_to_msgpack = msgspec.msgpack.Encoder().encode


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
    if type(value) is dict and (text := _as_json_object(value)):
        return Encoded(b"[%b,[],[]]" % text, (), (), (), NOTHING.local_classes, NOTHING.indices)
    encoder = _Encoder()
    try:
        return encoder.finish(encoder.node(value, 0), track)
    except _NeedsPickleError as reason:
        if not allow_pickle:
            raise TypeError(
                f"{reason} can be sent only as a pickle, and allow_pickle is False; "
                "use tensors, arrays, numbers, strings, bytes, None, dicts, lists and tuples"
            ) from None
    encoder = _Encoder()  # outside the handler, whose traceback keeps the first attempt's buffers alive
    return encoder.finish(encoder.pickled(value, open_objects), track)


def _as_json_object(value: dict[Any, Any]) -> bytes | None:
    """A fast path for a short dict from strings to strings or numbers, such as metrics. None for any other dict."""
    if len(value) < MANY and _NAMES.issuperset(map(type, value)) and _LITERALS.issuperset(map(type, value.values())):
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
        self._specs: list[Sequence[Any]] = []
        self._tensors: list[torch.Tensor] = []
        self._local_classes: dict[str, type] = {}
        self._tracked: dict[int, torch.Tensor] = {}
        self._indices: dict[int, int] = {}
        self._numbers: dict[int, int] = {}  # of the objects that `_once` has written, by id
        self._seen: list[object] = []  # so that no id in those two is reused

    def finish(self, tree: Any, track: bool) -> Encoded:
        tracked = self._tracked if track else {}
        header = _to_json([tree, self._specs, [*tracked]])
        return Encoded(header, self._tensors, self._specs, [*tracked.values()], self._local_classes, self._indices)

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

    def buffer(self, leaf: Any) -> int | None:
        """The index of a tensor's or array's buffer; None for anything else. One that appears twice is sent once."""
        if id(leaf) in self._indices:
            return self._indices[id(leaf)]
        if isinstance(leaf, torch.Tensor):
            tensor = tensors.checked(leaf)
            index = self._add(tensors.spec(tensor), tensor)
            if transforms.requires_grad(leaf):
                self._tracked[index] = leaf
        elif arrays.is_numpy(leaf):
            kind = "scalar" if isinstance(leaf, np.generic) else "array"
            index = self._add([kind, arrays.dtype_to_text(leaf.dtype), leaf.shape], arrays.as_bytes(leaf))
        else:
            return None
        self._indices[id(leaf)] = index
        self._seen.append(leaf)
        return index

    def pickled(self, value: Any, open_objects: bool) -> list[Any]:
        try:
            data, self._local_classes = pickling.dump(value, self.buffer, open_objects)
        except MemoryError:
            raise
        except Exception as error:
            reraise_if_from_handler(error)
            what = f"this {type(value).__name__}"
            raise TypeError(f"{what} cannot be pickled, so it cannot be sent ({summarize(error)})") from error
        return ["pickle", self._add_bytes(data)]

    def _container(self, value: Any, depth: int) -> Any:
        kind = type(value)
        depth = _inside(depth)
        if kind is dict and (text := _as_json_object(value)):
            return msgspec.Raw(text)
        items = value if kind is list or kind is tuple else [*chain.from_iterable(value.items())]
        if kind is OrderedDict:
            items.append(vars(value))  # a state dict keeps its version numbers in an attribute
        if len(items) < MANY:
            return [kind.__name__, *map(self.node, items, repeat(depth))]
        return ["long", kind.__name__, self._column(items, depth)]

    def _column(self, values: Sequence[Any], depth: int) -> list[Any]:
        node = self._in_bulk(values, depth) if len(values) >= MANY else None
        return node or ["items", *map(self.node, values, repeat(depth))]

    def _in_bulk(self, values: Sequence[Any], depth: int) -> list[Any] | None:
        kinds = set(map(type, values))
        if kinds <= _LITERALS:
            return (str in kinds and self._repeats(values, depth)) or self._packed("literals", values)
        if kinds.isdisjoint(_IN_COLUMNS):
            return None
        if len(kinds) > 1:
            return self._mixed(values, depth)
        kind = kinds.pop()
        if kind in arrays.NUMBERS:
            return ["scalars", self.buffer(np.fromiter(values, kind, len(values)))]
        if node := self._repeats(values, depth):
            return node
        if kind is bytes:  # long ones are sent from where they are
            return self._packed("blobs", values) if max(map(len, values)) <= arrays.SHORT else None
        return self._rows(kind, values, _inside(depth))

    def _packed(self, tag: str, values: Sequence[Any]) -> list[Any] | None:
        try:
            return [tag, self._add_bytes(_to_msgpack(values))]
        except (OverflowError, UnicodeError, msgspec.EncodeError) as error:  # an int beyond 64 bits, a lone surrogate
            reraise_if_from_handler(error)
            return None

    def _mixed(self, values: Sequence[Any], depth: int) -> list[Any]:
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(map(type, values)))}
        choices = [*map(numbers.__getitem__, map(type, values))]
        columns = ([*compress(values, map(number.__eq__, choices))] for number in numbers.values())
        return ["mixed", self._packed("literals", choices), *[self._column(column, depth) for column in columns]]

    def _repeats(self, values: Sequence[Any], depth: int) -> list[Any] | None:
        """An object that is listed again travels once. Otherwise a list that holds itself would grow at each level."""
        # An array of objects holds their addresses. Reading those takes a quarter of the time of calling `id` on each.
        ids = np.frombuffer(np.fromiter(values, object, len(values)).tobytes(), np.intp)
        ordered = np.sort(ids)
        is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
        if is_first.all():
            return None
        indices = np.searchsorted(ordered[is_first], ids)
        places = np.empty(np.count_nonzero(is_first), np.intp)
        places[indices] = np.arange(len(values))
        distinct = [*map(values.__getitem__, places.tolist())]
        return ["repeats", self._packed("literals", indices.tolist()), self._column(distinct, depth)]

    def _rows(self, kind: type, values: Sequence[Any], depth: int) -> list[Any]:
        lengths = [*map(len, values)]
        is_table = 0 < lengths[0] < MANY and lengths.count(lengths[0]) == len(lengths)
        if is_table and (kind is not dict or _have_the_same_names(values)):
            keys = [*values[0]] if kind is dict else range(lengths[0])
            columns = [self._column([*map(operator.itemgetter(key), values)], depth) for key in keys]
            return ["rows", kind.__name__, self._column(keys, depth) if kind is dict else None, *columns]
        items = chain.from_iterable(chain.from_iterable(map(dict.items, values)) if kind is dict else values)
        return ["ragged", kind.__name__, self._packed("literals", lengths), self._column([*items], depth)]

    def _once(self, value: Any, depth: int) -> list[Any]:
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if type(value) is OrderedDict:
            node = self._container(value, depth)
        else:
            # A bytearray is copied, because resizing it would free memory that is being sent.
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            node = [type(value).__name__, self._add_bytes(data if type(data) is bytes else bytes(memoryview(data)))]
        self._numbers[id(value)] = number = len(self._numbers)
        self._seen.append(value)
        return ["once", number, node]

    def _add_bytes(self, data: bytes) -> int:
        return self._add(["bytes", "|u1", [len(data)]], arrays.from_bytes(data))

    def _add(self, spec: Sequence[Any], data: torch.Tensor) -> int:
        self._tensors.append(data)
        self._specs.append(spec)
        return len(self._specs) - 1


def _inside(depth: int) -> int:
    """The depth of the items of a container that lies at `depth`."""
    if depth >= MAX_DEPTH:
        raise _NeedsPickleError(f"a value that holds itself, or is nested more than {MAX_DEPTH} deep,")
    return depth + 1


def _have_the_same_names(dicts: Sequence[dict[Any, Any]]) -> bool:
    """Only strings count: equal keys of other types, such as 1 and True, must not be taken for each other."""
    keys = [*chain.from_iterable(dicts)]
    return operator.countOf(map(type, keys), str) == len(keys) and keys == [*dicts[0]] * len(dicts)
