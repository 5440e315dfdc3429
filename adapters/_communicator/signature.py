"""What the members of a call must agree on."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from .._cache import Cache
from .identity import ResolvedGroup

Fields: TypeAlias = tuple[tuple[str, str], ...]
"""A call's arguments as text, such as `(("value", "float32[4]"), ("op", "sum"))`."""

REFUSED = "refused"
"""The only field of a call whose arguments were refused. It holds the reason."""


class Signature(NamedTuple):
    name: str
    fingerprint: bytes  # a hash of the name, the order of the ranks and the fields, which the members compare
    arguments: Mapping[str, str]  # the fields as the flight recorder keeps them


signatures: Cache[Signature] = Cache()
"""By name, group and fields."""


def new_signature(name: str, group: ResolvedGroup, fields: Fields) -> Signature:
    # A value's structure and a refusal's reason may contain the program's dict keys, which a trace must not.
    arguments = {field: text for field, text in fields if field != REFUSED}
    if "value" in arguments:
        arguments["value"] = f"{zlib.crc32(arguments['value'].encode(errors='replace')):08x}"
    fingerprint = hashlib.blake2b(repr((name, group.ranks, sorted(fields))).encode(), digest_size=16).digest()
    size = 128 * len(group.ranks) + sum(len(text) for _, text in fields)
    return signatures.put((name, group, fields), Signature(name, fingerprint, arguments), size)
