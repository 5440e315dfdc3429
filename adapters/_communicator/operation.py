"""What a queue runs: the base class of every collective, send and recv."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import torch

from .call import NO_LEAVES, Call, Fields, Leaves
from .communicator import Communicator
from .streams import current_device, on_accelerator
from .watchdog import InspectWait, Watchdog

if TYPE_CHECKING:
    from .._transport._native import Task

STAGING_WARNING = "rankgroup is copying GPU tensors through host memory"


class CallContext(msgspec.Struct):
    """What an operation is given when its turn comes."""

    call: Call
    communicator: Communicator
    watchdog: Watchdog  # every wait goes through it
    operation: "Operation | None" = None

    def current_accelerator(self) -> torch.device:
        """Where received tensors arrive."""
        return current_device(self.communicator.shared.local_rank)

    def own_accelerator(self) -> torch.device:
        """That of the call's tensors, if this rank passes any."""
        given = on_accelerator(self.operation.arguments() if self.operation else ())
        return given[0].device if given else self.current_accelerator()

    def warn_of_staging(self, nbytes: int, reason: str) -> None:
        """Once for each reason, when that many bytes are worth it."""
        given = self.communicator.shared.reasons_for_staging
        if nbytes >= self.communicator.limits.large_to_stage and reason not in given:
            given.add(reason)
            self.call.warning = f"{STAGING_WARNING}, which is slow, because {reason}"


class Operation(ABC):
    """The constructor runs on the caller's thread, and raises for bad arguments. It must not read tensors' elements,
    which an earlier async call may still be writing. `communicate` and `result` run when the call's turn comes.
    """

    fields: Fields = ()  # what the members must agree on, besides the collective, the root and the order of ranks
    describe_leaves: Callable[[], dict[str, str]] | None = None  # each leaf's dtype and shape, for a mismatch's message

    leaves: Leaves = NO_LEAVES  # for the flight recorder

    # For the queue.
    connects: ClassVar[bool] = True  # whether the communicator has to be connected first, if this is its first call
    may_launch = False  # on the GPU. A rank that only receives cannot know before the handshake
    inspect_wait: InspectWait | None = None
    meanwhile: Callable[[], None] | None = None  # for a recv: run on the caller's thread, before it waits for the peer
    task: "Task | None" = None  # it may be launched on the transport's own thread before its turn

    is_repeatable = True  # whether the steps that it runs through shared memory are all that it does to tensors

    # For autograd.
    is_differentiable: ClassVar[bool] = False
    grad_inputs: Sequence[torch.Tensor] = ()  # those that autograd should not follow are detached
    grad_outputs: Sequence[torch.Tensor] = ()  # after `communicate`: the result's tensors that must require grad

    @abstractmethod
    def communicate(self, context: CallContext) -> None:
        """Any error breaks the communicator, except a `MismatchError`, which all members raise at the same point."""

    def result(self) -> Any:
        """Build the call's result. The communication has ended, so an error here affects only this rank."""
        return None

    def finish(self, result: Any) -> Any:
        """If there are `grad_outputs`, this is applied to the result once they are part of the autograd graph."""
        return result

    def arguments(self) -> Iterable[torch.Tensor]:
        """The program's tensors that the call reads or writes."""
        return ()

    def received(self, result: Any) -> Iterable[object]:
        """The tensors that the call has allocated for its result, also those that are inside other objects."""
        return ()
