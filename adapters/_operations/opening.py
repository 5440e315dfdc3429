"""The exchange with which every collective starts.

It has the same form whatever the operation, so members that disagree still meet, and all find out.
Each message is a fingerprint of the call, then a note for everyone, then a parcel for its receiver.
What fits rides along, so a small call takes one round; what does not follows in rounds of its own.

That costs a message for each member. So a large group starts by reducing the fingerprint instead,
and goes on to the exchange only in calls that need to hear from everyone.
"""

from __future__ import annotations

import json
import math
import struct
import time
from collections.abc import Sequence

import torch

from .._base import buffers
from .._base.backend import CPU
from .._base.errors import MalformedError
from .._base.schema import read_json
from .._values.parcel import Body, Parcel
from . import limits
from .link import Link
from .mismatch import Statement, disagreement

NO_PARCEL = Parcel(b"", Body([], []))

# The fingerprint, the lengths of the note and the head, and then the sender's longest text, host body and
# device body for any peer, from which all members work out the same further rounds.
_PREFIX = struct.Struct("<16s5Q8x")
_START = _PREFIX.size

# Bodies are used where they lie, so each part of a message is padded to the widest dtype.
_ALIGNMENT = 16
_PADDING = [bytes(-size % _ALIGNMENT) for size in range(_ALIGNMENT)]


def check(link: Link) -> None:
    """The opening of a call that has nothing to send with it."""
    confirm(link) if link.is_large else Opening(link)


def confirm(link: Link, *lengths: int) -> Sequence[int]:
    """How a large group opens. Returns the greatest that any member has of each of two lengths."""
    words = struct.unpack("<2q", link.watch.call.fingerprint)
    mine = [*words, *(~word for word in words), *lengths, 0, 0][:6]
    greatest = torch.tensor(mine, dtype=torch.int64, device=CPU)
    link.all_reduce(greatest, "max")
    link.is_confirmed, link.watch.call.met = True, time.monotonic()
    found = greatest.tolist()
    if found[:4] != mine[:4]:  # with any difference, each member's is either not the greatest or not the least
        Opening(link)
    return found[4:]


class Opening:
    """Raises `MismatchError` on every member unless all have the same terms. Lists are in group order."""

    def __init__(self, link: Link, parcels: Sequence[Parcel] | None = None, note: bytes = b"") -> None:
        if link.is_large and not link.is_confirmed:
            confirm(link)
        self._link = link
        self._parcels = parcels or (NO_PARCEL,) * link.size
        self._room = limits.room(link.size)
        call = link.watch.call
        is_agreed = self._exchange(call.fingerprint, note)
        call.met = time.monotonic()
        if not is_agreed:
            self._compare(json.dumps([call.name, call.ranks, dict(call.terms), str(call.site)]).encode())
        self._read_texts(note)

    def most_bytes_from(self, member: int) -> float:
        """What a head from that member may claim for its body."""
        return math.inf if member == self._link.me else sum(self._prefixes[member][4:])

    def deliver(self, sinks: Sequence[Body], root: int | None = None, *, alike: bool = False) -> None:
        """Fill each peer's sink. `alike`: each member has one body for all. A `root` is the only such sender."""
        link, me = self._link, self._link.me
        for peer, rider in enumerate(self._riders):
            if rider is not None and peer != me:
                buffers.fill(sinks[peer].host, rider)
        if not (self._late_host or self._late_device):
            return
        bodies = [parcel.body for parcel in self._parcels]
        if root is not None:
            body = bodies[root] if me == root else sinks[root]
            link.stream_broadcast(body.host if self._riders[root] is None else (), root)
            link.stream_broadcast(body.device, root, on_device=True)
            return
        link.stream_all_to_all(
            [body.host if self._riders[me] is None else () for body in bodies],
            [sink.host if rider is None else () for rider, sink in zip(self._riders, sinks, strict=True)],
            self._late_host,
            alike=alike,
        )
        link.stream_all_to_all(
            [body.device for body in bodies],
            [sink.device for sink in sinks],
            self._late_device,
            on_device=True,
            alike=alike,
        )

    def bodies(self, size: int) -> list[memoryview]:
        """Instead of `deliver`, where every member's is `size` bytes on the host. They may be overwritten."""
        me = self._link.me
        bodies = [rider or memoryview(bytearray(size)) for rider in self._riders]
        if self._late_host:
            late = [
                [buffers.from_bytes(body)] * (rider is None) for body, rider in zip(bodies, self._riders, strict=True)
            ]
            self.deliver([Body(parts, []) for parts in late])
        if not self._riders[me]:
            buffers.pack(self._parcels[me].body.host, buffers.from_bytes(bodies[me]))
        return bodies

    def _exchange(self, fingerprint: bytes, note: bytes) -> bool:
        me, room, parcels = self._link.me, self._room, self._parcels
        text = host = device = 0
        last = NO_PARCEL  # one parcel often goes to every peer
        for peer, parcel in enumerate(parcels):
            if parcel is not last and peer != me:
                last = parcel
                text = max(text, len(parcel.head))
                host = max(host, buffers.length(parcel.body.host))
                device = max(device, buffers.length(parcel.body.device)) if parcel.body.device else device
        text += len(note) if len(parcels) > 1 else 0

        messages, message, written = [], bytearray(), None
        for peer, parcel in enumerate(parcels):
            if parcel is not written and peer != me:
                written, head = parcel, parcel.head
                pieces: list[bytes | memoryview] = [_PREFIX.pack(fingerprint, len(note), len(head), text, host, device)]
                if text and text <= room:
                    pieces += note, head, _PADDING[(len(note) + len(head)) % _ALIGNMENT]
                if host and text + host <= room:
                    pieces += buffers.memories(parcel.body.host)
                message = bytearray().join(pieces)
                message += _PADDING[len(message) % _ALIGNMENT]
            messages.append(message if peer != me else bytearray())

        self._messages = self._link.exchange(messages, _START + room + 3 * _ALIGNMENT - room % _ALIGNMENT)
        if parcels[me] is written:
            self._messages[me] = memoryview(message)
        else:
            self._messages[me] = memoryview(_PREFIX.pack(fingerprint, 0, 0, text, host, device))
        return self._read_prefixes(fingerprint)

    def _read_prefixes(self, fingerprint: bytes) -> bool:
        room, is_agreed = self._room, True
        self._prefixes = []
        self._riders: list[memoryview | None] = []  # each member's host body and beyond, if it has come
        self._longest_text = self._late_host = self._late_device = 0
        for message in self._messages:
            prefix = _PREFIX.unpack_from(message) if len(message) >= _START else (b"", 1, 0, 0, 0, 0)
            theirs, note, head, text, host, device = prefix
            if note + head > text:
                raise MalformedError("a member's opening message is malformed")
            self._prefixes.append(prefix)
            is_agreed &= theirs == fingerprint
            if text + host <= room:
                self._riders.append(message[_START + note + head + -(note + head) % _ALIGNMENT :])
            else:
                self._riders.append(None)
                self._late_host = max(self._late_host, host)
            if text or device:
                self._longest_text = max(self._longest_text, text)
                self._late_device = max(self._late_device, device)
        return is_agreed

    def _read_texts(self, note: bytes) -> None:
        link, me = self._link, self._link.me
        self.notes, self.heads = [b""] * link.size, [b""] * link.size
        if self._longest_text:
            texts = [message[_START:] for message in self._messages]
            if self._longest_text > self._room:
                self._receive_late_texts(note, texts)
            for member, (_, end_of_note, head, *_) in enumerate(self._prefixes):
                self.notes[member] = bytes(texts[member][:end_of_note])
                self.heads[member] = bytes(texts[member][end_of_note : end_of_note + head])
        self.notes[me], self.heads[me] = note, self._parcels[me].head

    def _receive_late_texts(self, note: bytes, texts: list[memoryview]) -> None:
        is_late = [prefix[3] > self._room for prefix in self._prefixes]
        for member, prefix in enumerate(self._prefixes):
            if is_late[member]:
                texts[member] = memoryview(bytearray(prefix[1] + prefix[2]))
        own = [[buffers.from_bytes(bytearray(note + each.head))] * is_late[self._link.me] for each in self._parcels]
        theirs = [[buffers.from_bytes(text)] if late else [] for text, late in zip(texts, is_late, strict=True)]
        self._link.stream_all_to_all(own, theirs, self._longest_text)

    def _compare(self, statement: bytes) -> None:
        """All members know by now that they disagree, so they can take another round to say how."""
        self._parcels = (NO_PARCEL,) * self._link.size
        self._exchange(b"", statement)
        self._read_texts(statement)
        statements = [read_json(note, Statement, "a member's call") for note in self.notes]
        raise disagreement(self._link.watch.call, statements)
