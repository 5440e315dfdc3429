"""The sizes at which the algorithm changes. They must be the same on every rank of a job."""

import functools

import msgspec
import torch

from .link import EAGER_CAPACITY

_LEAST_EAGER = 256


class Limits(msgspec.Struct, frozen=True):
    """A communicator has one, and hands it to the algorithms that run on it."""

    chunk: int = 16 << 20
    """The most bytes that a rank passes to the transport at once. It bounds scratch memory, and stays under the 2 GiB
    at which Horovod aborts."""

    device_chunk: int = 256 << 20
    """The same for NCCL, where each launch is costly."""

    large_to_stage: int = 1 << 20
    """A collective that stages this many bytes of accelerator data through the host warns, once."""

    eager: int = EAGER_CAPACITY
    """The most bytes of eager data that a rank receives with a handshake, from all of its peers together."""

    least_by_host: int = 1 << 20
    """A smaller reduction across hosts takes the flat route, which has fewer steps."""

    packed: int = 64 << 10
    """`send` packs tensors of fewer bytes together, and sends larger ones without a copy."""

    max_small_group: int = 16
    """In a larger group, a call avoids sending a message to each member where it can, unless all share memory."""

    branches: int = 8
    """The fan-in of the tree in which a large group reduces what its backend cannot."""

    def chunk_on(self, staging: torch.device) -> int:
        return self.chunk if staging.type == "cpu" else self.device_chunk

    @functools.lru_cache(1024)  # noqa: B019 (there are few, and every call asks)
    def eager_bytes(self, group_size: int) -> int:
        """How many bytes one member may send to another with the handshake."""
        share = self.eager // (group_size - 1 or 1) // 16 * 16  # keeps messages that arrive side by side aligned
        return share if share > _LEAST_EAGER else _LEAST_EAGER
