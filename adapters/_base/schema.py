"""Reading JSON that came from elsewhere, against a type."""

from __future__ import annotations

import functools
import json
import types
import typing
from collections.abc import Callable, Iterable
from itertools import count, repeat
from typing import Any, Literal, TypeAlias

from .errors import MalformedError


def read_json(text: str | bytes, expected: Any, what: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"{what} is not valid JSON ({error})") from None
    check(value, expected, what)
    return value


def check(value: Any, expected: Any, what: str) -> None:
    if (place := _finder(expected)(value)) is not None:
        raise MalformedError(f"{what} is malformed{' at ' if place else ''}{place}")


_UNIONS = (types.UnionType, typing.Union)

_Finder: TypeAlias = Callable[[Any], str | None]


@functools.cache
def _finder(expected: Any) -> _Finder:
    """Gives the path to the first part that does not fit. A tuple stands for a list, and unknown keys pass."""
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if expected is Any:
        return lambda value: None
    if origin is Literal:
        return lambda value: None if value in arguments else ""
    if typing.is_typeddict(expected):
        fields = {name: _finder(kind) for name, kind in typing.get_type_hints(expected).items()}
        return lambda value: (
            _first(fields, [value.get(name, ...) for name in fields], fields.values()) if type(value) is dict else ""
        )
    inner = [_finder(argument) for argument in arguments]
    if origin in _UNIONS:
        return lambda value: None if any(find(value) is None for find in inner) else ""
    if origin is list:
        return functools.partial(_in_list, _simple_types(arguments[0]), inner[0])
    if origin is tuple:
        return lambda value: _first(count(), value, inner) if type(value) is list and len(value) == len(inner) else ""
    if origin is dict:
        return lambda value: _first(value, value.values(), repeat(inner[1])) if type(value) is dict else ""
    accepted = _simple_types(expected)
    return lambda value: None if type(value) in accepted else ""


def _simple_types(expected: Any) -> set[Any]:
    """The types whose every value fits."""
    if typing.get_origin(expected) in _UNIONS:
        return {kind for option in typing.get_args(expected) for kind in _simple_types(option)}
    return {int, float} if expected is float else {expected}


def _in_list(simple: set[Any], find: _Finder, value: Any) -> str | None:
    if type(value) is not list:
        return ""
    return None if simple.issuperset(map(type, value)) else _first(count(), value, repeat(find))


def _first(keys: Iterable[Any], items: Iterable[Any], finders: Iterable[_Finder]) -> str | None:
    for key, item, find in zip(keys, items, finders, strict=False):
        if (place := find(item)) is not None:
            return f"[{key!r}]{place}"
    return None
