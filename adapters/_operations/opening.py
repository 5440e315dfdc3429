"""The exchange with which every collective starts.

It has the same form whatever the operation, so members that disagree still meet, and all find out.
Each message is a fingerprint of the call, then a note for everyone, then a parcel for its receiver.
What fits rides along, so a small call takes one round; what does not follows in rounds of its own.
"""

from __future__ import annotations

import hashlib
import json
import math
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from .._base import buffers
from .._base.errors import MalformedError
from .._base.schema import read_json
from .._values.parcel import Body, Parcel
from . import limits
from .link import Link
from .mismatch import Statement, disagreement

NO_PARCEL = Parcel(b"", Body.of())

_PREFIX = struct.Struct("<16s5Q")


class _Prefix(NamedTuple):
    fingerprint: bytes
    note: int
    head: int
    # The sender's longest to any peer, from which all members work out the same further rounds.
    longest_text: int
    longest_host: int
    longest_device: int

    def text_rides(self, room: int) -> bool:
        return self.longest_text <= room

    def host_rides(self, room: int) -> bool:
        return self.longest_text + self.longest_host <= room


class Opening:
    """Raises `MismatchError` on every member unless all have the same terms. Lists are in group order."""

    def __init__(self, link: Link, parcels: Sequence[Parcel] | None = None, note: bytes = b"") -> None:
        self._link = link
        self._parcels = parcels or [NO_PARCEL] * link.size
        self._room = limits.room(link.size)
        call = link.watch.call
        fingerprint = hashlib.blake2b(repr((call.name, call.ranks, call.terms)).encode(), digest_size=16).digest()
        self._exchange(fingerprint, note)
        call.met = time.monotonic()
        if any(prefix.fingerprint != fingerprint for prefix in self._prefixes):
            statement = [call.name, call.ranks, call.terms, str(call.site)]
            self._parcels = [NO_PARCEL] * link.size
            self._compare(json.dumps(statement).encode())
        self._read_texts(note)

    def most_bytes_from(self, member: int) -> float:
        """What a head from that member may claim for its body."""
        prefix = self._prefixes[member]
        return math.inf if member == self._link.me else prefix.longest_host + prefix.longest_device

    def deliver(self, sinks: Sequence[Body], root: int | None = None) -> None:
        """Fill each peer's sink with its body. A `root` is the only sender, of one body for all."""
        link, bodies = self._link, [parcel.body for parcel in self._parcels]
        rides = [prefix.host_rides(self._room) for prefix in self._prefixes]
        for peer, prefix in enumerate(self._prefixes):
            if peer != link.me and rides[peer] and (size := buffers.length(sinks[peer].host)):
                start = _PREFIX.size + prefix.note + prefix.head
                buffers.unpack(buffers.from_bytes(self._messages[peer][start : start + size]), sinks[peer].host)

        if root is not None:
            body = bodies[root] if link.me == root else sinks[root]
            if link.size > 1:
                link.stream_broadcast(() if rides[root] else body.host, root)
                link.stream_broadcast(body.device, root, on_device=True)
            return
        link.stream_all_to_all(
            [() if rides[link.me] else body.host for body in bodies],
            [() if rode else sink.host for rode, sink in zip(rides, sinks, strict=True)],
            max(0 if rode else prefix.longest_host for rode, prefix in zip(rides, self._prefixes, strict=True)),
        )
        link.stream_all_to_all(
            [body.device for body in bodies],
            [sink.device for sink in sinks],
            max(prefix.longest_device for prefix in self._prefixes),
            on_device=True,
        )

    def _exchange(self, fingerprint: bytes, note: bytes) -> None:
        me = self._link.me
        outgoing = {id(parcel): parcel for peer, parcel in enumerate(self._parcels) if peer != me}
        own = _Prefix(
            fingerprint,
            len(note),
            0,
            len(note) + max((len(parcel.head) for parcel in outgoing.values()), default=0) if outgoing else 0,
            max((buffers.length(parcel.body.host) for parcel in outgoing.values()), default=0),
            max((buffers.length(parcel.body.device) for parcel in outgoing.values()), default=0),
        )
        written = {key: self._write(own, note, parcel) for key, parcel in outgoing.items()}
        messages = [bytearray() if peer == me else written[id(parcel)] for peer, parcel in enumerate(self._parcels)]
        self._messages = self._link.exchange(messages, _PREFIX.size + self._room)
        self._prefixes = [own if peer == me else _read_prefix(message) for peer, message in enumerate(self._messages)]

    def _write(self, own: _Prefix, note: bytes, parcel: Parcel) -> bytearray:
        text = note + parcel.head if own.text_rides(self._room) else b""
        size = buffers.length(parcel.body.host) if own.host_rides(self._room) else 0
        start = _PREFIX.size + len(text)
        message = bytearray(start + size)
        _PREFIX.pack_into(message, 0, own.fingerprint, len(note), len(parcel.head), *own[3:])
        message[_PREFIX.size : start] = text
        if size:
            buffers.pack(parcel.body.host, buffers.from_bytes(memoryview(message)[start:]))
        return message

    def _read_texts(self, note: bytes) -> None:
        link = self._link
        rides = [prefix.text_rides(self._room) for prefix in self._prefixes]
        texts = [
            message[_PREFIX.size : _PREFIX.size + prefix.note + prefix.head]
            if rode
            else memoryview(bytearray(prefix.note + prefix.head))
            for rode, prefix, message in zip(rides, self._prefixes, self._messages, strict=True)
        ]
        if not all(rides):
            link.stream_all_to_all(
                [() if rides[link.me] else [buffers.from_bytes(bytearray(note + each.head))] for each in self._parcels],
                [() if rode else [buffers.from_bytes(text)] for rode, text in zip(rides, texts, strict=True)],
                max(prefix.longest_text for prefix in self._prefixes),
            )
        self.notes = [bytes(text[: prefix.note]) for text, prefix in zip(texts, self._prefixes, strict=True)]
        self.heads = [bytes(text[prefix.note :]) for text, prefix in zip(texts, self._prefixes, strict=True)]
        self.notes[link.me], self.heads[link.me] = note, self._parcels[link.me].head

    def _compare(self, statement: bytes) -> None:
        """All members know by now that they disagree, so they can take another round to say how."""
        self._exchange(b"", statement)
        self._read_texts(statement)
        raise disagreement(
            self._link.watch.call, [read_json(note, Statement, "a member's call") for note in self.notes]
        )


def _read_prefix(message: memoryview) -> _Prefix:
    prefix = _Prefix(*_PREFIX.unpack_from(message)) if len(message) >= _PREFIX.size else None
    if prefix is None or prefix.note + prefix.head > prefix.longest_text:
        raise MalformedError("a member's opening message is malformed")
    return prefix
