"""The sizes at which the algorithm changes. They must be the same on every rank of a job."""

from __future__ import annotations

import torch

from .._transport.link import EAGER_CAPACITY

CHUNK = 16 << 20
"""The most bytes that a rank passes to the transport at once. It bounds scratch memory, and Horovod aborts at 2 GiB."""

DEVICE_CHUNK = 256 << 20
"""The same for NCCL, where each launch is costly."""

LARGE_TO_STAGE = 1 << 20
"""A collective that stages this many bytes of accelerator data through the host warns, once."""

EAGER = EAGER_CAPACITY
"""The most bytes of eager data that a rank receives with a handshake, from all of its peers together."""

LEAST_BY_HOST = 1 << 20
"""A smaller reduction across hosts takes the flat route, which has fewer steps."""

PACKED = 64 << 10
"""`send` packs tensors of fewer bytes together, and sends larger ones without a copy."""

MAX_SMALL_GROUP = 16
"""In a larger group, a call avoids sending a message to each member where it can, unless all share memory."""

BRANCHES = 8
"""The fan-in of the tree in which a large group reduces what its backend cannot."""

_LEAST_EAGER = 256


def chunk(staging: torch.device) -> int:
    return CHUNK if staging.type == "cpu" else DEVICE_CHUNK


def eager_bytes(group_size: int) -> int:
    """How many bytes one member may send to another with the handshake."""
    share = EAGER // (group_size - 1 or 1) // 16 * 16  # keeps messages that arrive side by side aligned
    return share if share > _LEAST_EAGER else _LEAST_EAGER
