"""The base class of every collective, send and recv."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from .._communicator.call import LeafSpec
from .._communicator.signature import Fields
from .._communicator.work import Runnable


class Operation(Runnable):
    """The constructor runs on the caller's thread, and raises for bad arguments. It must not read tensors' elements,
    which an earlier async call may still be writing. `communicate` and `result` run when the call's turn comes.
    """

    fields: Fields = ()  # what the members must agree on, besides the collective, the root and the order of ranks

    # For the flight recorder: the first few leaves, and how many there are.
    leaves: Sequence[LeafSpec] = ()
    leaf_count = 0

    # For autograd.
    is_differentiable: ClassVar[bool] = False
    inputs: Sequence[torch.Tensor] = ()  # those that autograd should not follow are detached
    outputs: Sequence[torch.Tensor] = ()  # after `communicate`: the tensors of the result that must require grad

    def describe_leaves(self) -> dict[str, str]:
        """If the members must agree on them: each leaf's dtype and shape, by its place in the value."""
        return {}

    def finish(self, result: Any) -> Any:
        """If there are `outputs`, this is applied to the result once they are part of the autograd graph."""
        return result
