"""The calls that carry no value: `barrier`, `free`, and the placeholder for a call whose arguments were refused."""

from .._communicator import creation
from .._communicator.call import REFUSED
from .._communicator.operation import CallContext, Operation
from .._errors import summarize
from . import handshake
from .channel import Channel


class Barrier(Operation):
    def communicate(self, context: CallContext) -> None:
        handshake.empty_handshake(Channel(context))


class Free(Barrier):
    connects = False

    def communicate(self, context: CallContext) -> None:
        communicator = context.communicator
        if communicator.connection is not None:
            super().communicate(context)
            creation.release(context)
        communicator.stop_retaining()


class Refusal(Operation):
    """Takes the place of a call whose arguments were refused, so that the peers learn why instead of waiting."""

    def __init__(self, reason: Exception, *, peers_handshake: bool) -> None:
        self._reason = summarize(reason)
        self._peers_handshake = peers_handshake
        self.fields = ((REFUSED, self._reason),)

    def communicate(self, context: CallContext) -> None:
        channel = Channel(context)
        if not self._peers_handshake:
            raise RuntimeError(f"{self._reason} (with checks=False, this breaks the group)")
        handshake.empty_handshake(channel)
