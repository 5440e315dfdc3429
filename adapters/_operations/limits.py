"""The sizes at which the route changes. Every rank of a job must have the same."""

from __future__ import annotations

CHUNK = 16 << 20
"""The most bytes that a rank passes to one primitive. It bounds scratch memory, and Horovod aborts at 2 GiB."""

OPENING = 256 << 10
"""The most bytes that a rank receives with an opening, from all its peers together."""

PACKED = 64 << 10
"""Between two ranks, buffers of fewer bytes are packed together. The others go from where they lie."""

MOST_PEERS = 16
"""In a larger group, a call avoids a message for each member where it can."""

BRANCHES = 8
"""Of the tree in which such a group reduces what its backend cannot."""

_LEAST_ROOM = 256


def room(size: int) -> int:
    """How many bytes may ride with the opening, from one member to another."""
    return max(OPENING // max(size - 1, 1), _LEAST_ROOM)
