"""A torch.distributed call on GPU tensors: it is checked, and then goes to NCCL as it is."""

from collections.abc import Iterable
from typing import Any

import torch

from ..._collectives import handshake
from ..._collectives.channel import Channel
from ..._communicator.operation import CallContext, Operation
from ..._transport.interface import EngineCall


class PassThrough(Operation):
    """`staged` is the same call as our own operation. It runs if the members turn out to have no NCCL.

    The result is that one's, or None if NCCL has filled the outputs.
    """

    may_launch = True
    _is_staged = False

    def __init__(self, call: EngineCall, staged: Operation) -> None:
        self._call, self._staged = call, staged
        self.fields = (*staged.fields, ("contiguous", "True"))
        self.leaves, self.leaf_count = staged.leaves, staged.leaf_count

    def communicate(self, context: CallContext) -> None:
        channel = Channel(context)
        handshake.empty_handshake(channel)
        if not channel.launch_as_it_is(self._call):
            self._is_staged = True
            self._staged.communicate(context)

    def result(self) -> Any:
        return self._staged.result() if self._is_staged else None

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._call.tensors

    def received(self, result: Any) -> Iterable[object]:
        return self._staged.received(result) if self._is_staged else ()
