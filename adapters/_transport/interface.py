"""What a backend implements to move data. A transport moves bytes and numbers, and applies none of our rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import torch

from .._waiting import Wait

CPU = torch.device("cpu")
EMPTY = torch.empty(0, dtype=torch.uint8, device=CPU)

_REDUCIBLE = frozenset(
    [(dtype, op) for dtype in (torch.float32, torch.float64) for op in ("sum", "prod")]
    + [(dtype, op) for dtype in (torch.int32, torch.int64) for op in ("sum", "prod", "min", "max")]
)


class PeerGoneError(ConnectionError):
    """From a transport that knows which rank it has lost."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"the process of rank {rank} has ended, or has closed its connections")
        self.rank = rank


class Slicing(NamedTuple):
    """One chunk of a reduction, cut so that each member reduces one slice. All members cut alike."""

    slices: Sequence[torch.Tensor]  # of this member's input
    own: int
    out: torch.Tensor  # for the result of slice `own`; it may be that slice
    parts: Sequence[torch.Tensor]  # for the result of every slice, with `out` among them; none in a reduce-scatter


class Reducer(Protocol):
    """The arithmetic of a reduction. Shared memory has compiled code with the same results."""

    op: str
    positions: Sequence[int]
    """Where each member's row comes in the reduction. Empty if they come in the members' order."""

    partial_dtype: torch.dtype | None
    """The dtype of partial results, or None if the members' rows must be reduced all at once."""

    def reduce(self, rows: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        """With a row from each member."""

    def reduce_partials(self, partials: Sequence[torch.Tensor], out: torch.Tensor) -> None: ...

    def scratch(self, nbytes: int) -> torch.Tensor: ...


class Collectives(ABC):
    """Ranks are positions among the communicator's sorted members.

    Tensors are flat and contiguous. One thread at a time runs collectives, and none does after `wait` has raised.
    """

    @abstractmethod
    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        """Fill `receives[i]` with the bytes that member i sends here. This rank's own entries are empty."""

    def reduce_slices(self, slicing: Slicing, reducer: Reducer, wait: Wait) -> None:
        """A reduce-scatter with the caller's arithmetic, and then an all-gather if the slicing has `parts`."""
        slices, own, out, parts = slicing
        sizes = [0 if member == own else slices[own].nbytes for member in range(len(slices))]
        inboxes = reducer.scratch(sum(sizes)).split_with_sizes(sizes)
        sends = [inboxes[own] if member == own else each.view(torch.uint8) for member, each in enumerate(slices)]
        self.all_to_all(sends, inboxes, wait)
        if out.nbytes:
            rows = [slices[own] if m == own else inbox.view(slices[own].dtype) for m, inbox in enumerate(inboxes)]
            reducer.reduce(rows, out)
        if parts:
            self.all_gather([part.view(torch.uint8) for part in parts], own, wait)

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
        """Reduce in place. The dtype and `op` are in `Traits.reducible`."""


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

    @abstractmethod
    def close(self, *, broken: bool) -> None: ...


class Traits(NamedTuple):
    """What a transport can do, and what it is good at. The algorithms choose their route from this alone."""

    reducible: frozenset[tuple[torch.dtype, str]] = _REDUCIBLE
    """The dtypes and ops that `all_reduce` gets right. Gloo, Horovod and MPI each get some of the others wrong."""

    slow: Literal["all_reduce", "all_to_all"] | None = None
    """A collective to avoid. In a small group, an all-to-all and an all-gather can replace `all_reduce`. And the
    backend's own `broadcast` and `all_reduce` can replace going within each host first, which needs `all_to_all`."""

    chunks_per_reduce: int = 1
    """How many chunks one reduction may take. More than one only if its scratch memory does not grow with them."""

    shared_memory: Literal["all", "within each host"] | None = None
    """Which members share memory. Between those a message is cheap, and `reduce_slices` beats `all_reduce`."""


class Transport(Collectives):
    """The connections of one communicator. It moves CPU tensors, and a collective returns once it has ended."""

    traits = Traits()

    make_progress: Callable[[], object] | None = None
    """For a backend whose transfers, the program's own too, advance only while some call into it is made."""

    @abstractmethod
    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        """Send `messages[i]` to member i, and return what each member sent. This rank's own entries are ignored.

        A message has at most `capacity` bytes. A received one may have garbage after its end, and is valid until the
        next exchange.
        """

    def stop(self) -> None:
        """The communicator is broken. End the collectives that run on a thread of the transport's own."""

    def await_abandoned(self, seconds: float) -> None:
        """Give a collective that cannot be cancelled, and may still write to its buffers, that long to end."""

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
