"""What a backend implements to move data. A transport moves bytes and numbers, and applies none of our rules."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

import torch

from .._concurrency.waiting import Wait

CPU = torch.device("cpu")
EMPTY = torch.empty(0, dtype=torch.uint8, device=CPU)


class PeerGoneError(ConnectionError):
    """From a transport that knows which rank it has lost."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"the process of rank {rank} has ended, or has closed its connections")
        self.rank = rank


class Collectives(ABC):
    """Ranks are positions among the communicator's sorted members.

    Tensors are flat and contiguous. One thread at a time runs collectives, and none does after `wait` has raised.
    """

    @abstractmethod
    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        """Fill `receives[i]` with the bytes that member i sends here. This rank's own entries are empty."""

    def gather_slices(
        self, slices: Sequence[torch.Tensor], own: int, allocate: Callable[[int], torch.Tensor], wait: Wait
    ) -> list[torch.Tensor]:
        """Send member i the bytes `slices[i]`, and return each member's `slices[own]`, to be read at once.

        `allocate` gives that many bytes of scratch memory.
        """
        sizes = [0 if member == own else slices[own].nbytes for member in range(len(slices))]
        rows = [*allocate(sum(sizes)).split_with_sizes(sizes)]
        self.all_to_all([*slices[:own], rows[own], *slices[own + 1 :]], rows, wait)
        rows[own] = slices[own]
        return rows

    def all_gather(self, parts: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        """Fill `parts[i]` with the bytes that member i has in its own `parts[i]`."""
        nothing = EMPTY if parts[own].is_cpu else parts[own][:0]
        sends = [nothing if member == own else parts[own] for member in range(len(parts))]
        self.all_to_all(sends, [*parts[:own], nothing, *parts[own + 1 :]], wait)

    @abstractmethod
    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        """Overwrite `buffer` with the root's bytes."""

    @abstractmethod
    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        """Reduce in place. The dtype and `op` are in `Transport.reducible`."""


class Launch(Protocol):
    """A collective that has been put on a GPU's stream."""

    def has_ended(self) -> bool:
        """Asks the GPU. That would spoil a CUDA graph that another thread is capturing, so do it rarely."""

    def is_known_to_have_ended(self) -> bool:
        """Does not ask the GPU, and so may say no for a while after the end."""

    def has_failed(self) -> bool:
        """Whether the backend has reported an error. The kernel may still be waiting."""


class DeviceTransport(Collectives):
    """Moves tensors that are on `device`. A collective returns once it is launched, and orders the current stream."""

    device: torch.device
    latest: Launch | None = None
    is_aborted = False

    @abstractmethod
    def abort(self) -> None:
        """Start to end every launch, and refuse new ones. Any thread may call it, and it does not block."""


class Transport(Collectives):
    """The connections of one communicator. It moves CPU tensors, and a collective returns once it has ended."""

    reducible: frozenset[tuple[torch.dtype, str]] = frozenset(
        [(dtype, op) for dtype in (torch.float32, torch.float64) for op in ("sum", "prod")]
        + [(dtype, op) for dtype in (torch.int32, torch.int64) for op in ("sum", "prod", "min", "max")]
    )
    """The dtypes and ops that `all_reduce` gets right. Gloo, Horovod and MPI each get some of the others wrong."""

    is_slow_to_reduce: ClassVar[bool] = False
    """Whether, in a small group, `all_reduce` is slower than an all-to-all followed by an all-gather."""

    chunks_per_reduce: ClassVar[int] = 1
    """How many chunks one `all_reduce` may take. More than one only if its scratch memory does not grow with them."""

    max_slice: int = sys.maxsize
    """The most bytes in a slice of `gather_slices`."""

    make_progress: Callable[[], object] | None = None
    """For a backend whose transfers, the program's own too, advance only while some call into it is made."""

    @abstractmethod
    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        """Send `messages[i]` to member i, and return what each member sent. This rank's own entries are ignored.

        A message has at most `capacity` bytes. A received one may have garbage after its end, and is valid until the
        next exchange.
        """

    def device_transport(self, own: Callable[[], torch.device], wait: Wait) -> DeviceTransport | None:
        """The transport for the members' accelerators, if there can be one. The first call is a collective."""
        return None

    @abstractmethod
    def close(self, *, broken: bool) -> None:
        """Release the connections. `broken` means that some member may have abandoned a transfer."""


class Transfer(Protocol):
    """Sends or receives that have been started. It must be kept until they have ended or the transport is closed."""

    def ready(self, seconds: float, /) -> bool:
        """Whether they have all ended, after blocking for that long at most."""

    def finish(self) -> None:
        """A cheaper way to complete sends that the peer is known to have received."""


class PointToPointTransport(Transport):
    """Also moves CPU bytes from one member to another, in order for each tag. Two threads may use it at once.

    `peer_is_ready` says that the peer has already reached the matching call, so the wait will be short.
    """

    @abstractmethod
    def isend(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, *, peer_is_ready: bool) -> Transfer:
        """Start to send each buffer as one message."""

    @abstractmethod
    def irecv(self, buffers: Sequence[torch.Tensor], peer: int, tag: int, *, peer_is_ready: bool) -> Transfer:
        """Start to fill each buffer from the next message, which may be shorter."""
