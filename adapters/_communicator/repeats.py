"""Calls that a program makes again and again, which the compiled code runs whole.

A call's arguments give a key, and an earlier call with that key gives a plan: the bytes that it has sent and received
before its data, and where the data lay. A repeated call sends the same bytes, and checks that it receives the same.
So a peer cannot tell which path a rank has taken. If anything differs, or a peer is late, it goes on as an ordinary
call.
"""

from typing import TYPE_CHECKING, Any, Protocol

import torch

from .._cache import Cache
from .._transport import shm_segment
from ..torch.private import are_transforms_active, forward_level
from .call import Call, Fields

if TYPE_CHECKING:
    from .operation import Operation

SECONDS_TO_ATTEMPT = 0.002
"""For this long a repeated call waits in the compiled code, without a number or a watchdog."""

plans: Cache[Any] = Cache()
"""By key. They hold no tensors."""

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def describe(arguments: tuple[Any, ...]) -> tuple[bytes, list[torch.Tensor], list[int]] | None:
    """The key of a call that might be repeated, its tensors, and their addresses. Its value comes first."""
    if shm_segment.IS_COMPILED and forward_level() < 0 and not are_transforms_active():
        return shm_segment.native.describe(arguments, _ORDINARY)
    return None


def template_of(call: Call, fields: Fields) -> Call:
    """What the call's repetitions have in common with it."""
    template = Call(call.signature, fields, call.group, call.site, 0.0, call.timeout, call.leaves)
    template.envelope, template.sequence, template.generation = call.envelope, call.sequence, call.generation
    return template


class Repeat(Protocol):
    """What `CallQueue.repeat` runs."""

    result: Any

    @property
    def is_unfinished(self) -> bool:
        """Whether the peers may have seen the start of a call that has not ended."""

    def new_call(self) -> Call: ...

    def rest(self) -> "Operation":
        """What goes on from where `attempt` has stopped."""
