"""The compiled route within one host. Its source is in `native/`.

A call that takes `seconds` releases the GIL, and waits for about that long at most. A signal ends the wait early.
Addresses are trusted, and nothing in the shared memory is.
"""

from typing import Any, TypeAlias

import torch

MEMBER_BYTES: int
"""The memory of a group has this much for each member."""
LINK_BYTES: int
DATA_BYTES: int
"""What a link holds in each direction."""

Span: TypeAlias = tuple[int, int, int]
"""The index of an operand, an offset into it, and a number of bytes."""
Route: TypeAlias = tuple[list[Span], list[Span], bytes | bytearray, bytes, int]
Step: TypeAlias = tuple[int, tuple[Route, ...], bool, int, str, bool, bool]
"""These two are as in `native/collectives.h`. A step ends with the arguments of `find_reduction`."""

Ledger: TypeAlias = tuple[dict[str, int], dict[str, int], str, Any, Any]
"""Where a call that has ended is counted and recorded: the counts of begun and of finished calls, the sequence that is
its key in both, a recorder, and a template. The recorder gets `add((template, site, number, began, met, ended))`."""

def create_memory(size: int, /) -> int:
    """A descriptor of that many zeros, which have no name."""

def frame_capacity(members: int, /) -> int: ...
def vectors(name: str = ..., /) -> str:
    """The widest vectors that later programs use: "avx512", "avx2" or "baseline". With a name, it first sets that."""

def hold_sigterm(doorbell: int, /) -> None:
    """Put a handler in front of the present one. It writes to that descriptor, and delays the signal for a second."""

def release_sigterm() -> None:
    """Deliver a delayed signal now."""

def describe(
    arguments: tuple[Any, ...], types: tuple[type, type], /
) -> tuple[bytes, list[torch.Tensor], list[int]] | None:
    """A key for a call's arguments, their tensors, and those tensors' addresses.

    The key covers the containers, the plain values in them, and each tensor's dtype, shape, `requires_grad` and overlap
    with the others. It is None unless every tensor has one of `types`, and is contiguous, on the CPU and not empty.
    Tensors must all be in the first argument. Elsewhere one stands for its elements, as a rank may.
    """

class Group:
    def __new__(cls, descriptor: int, members: int, own: int, /) -> Group: ...
    def received(self) -> list[bytearray]:
        """What each member has sent in the latest round."""

    def awaited(self) -> list[bool]: ...
    def stop(self) -> None:
        """For good. Once it returns, no task that was launched touches its operands again."""

    def close(self) -> None: ...

class Program:
    def __new__(cls, group: Group, steps: tuple[Step, ...], /) -> Program: ...

class Task:
    """One run of a program. If it is dropped halfway, its group is stopped."""

    def __new__(cls, program: Program, addresses: list[int], kept: object, /) -> Task: ...
    @property
    def has_deviated(self) -> bool:
        """A member's header was not the expected one. The next task takes over this one's first round."""

    @property
    def is_unfinished(self) -> bool:
        """It has begun, and is not done."""

    @property
    def began(self) -> float: ...
    @property
    def met(self) -> float: ...
    def ready(self, seconds: float, /) -> bool:
        """Run it, or wait for it if it was launched. Returns whether it is done or has deviated."""

    def attempt(self, seconds: float, ledger: Ledger, site: object, /) -> bool:
        """Run it, and if that gets it done, record it. No signal handler can come between the two."""

    def launch(self, previous: Task | None, /) -> bool:
        """Hand it to the group's own thread, if the task before it is done or has been launched."""

class Link:
    def __new__(cls, descriptor: int, own: int, /) -> Link: ...
    def request(self, tag: int, /) -> None: ...
    def poll_request(self, seconds: float, /) -> int | None: ...
    def peek(self, length: int, seconds: float, /) -> bytearray | None: ...
    def skip(self, length: int, /) -> None: ...
    def transfer(self, writes: bool, address: int, length: int, seconds: float, /) -> int:
        """Returns how many bytes it has written or read."""

    def attempt_send(
        self, tag: int, header: bytes, address: int, length: int, seconds: float, ledger: Ledger, site: object, /
    ) -> bool:
        """If the next request is for that tag: answer it, and record the call. Otherwise it does nothing."""

    def attempt_receive(
        self, tag: int, header: bytes, address: int, length: int, seconds: float, ledger: Ledger, site: object, /
    ) -> bool:
        """If the next message has that header: take it, and record the call. Otherwise it does nothing."""

    def mark(self, tag: int, is_sending: bool, /) -> None: ...
    def is_marked(self, tag: int, /) -> bool: ...
    def wake(self, sender: bool, /) -> None: ...
    def close(self) -> None: ...
