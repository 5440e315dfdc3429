"""What every collective's task has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import torch

from .._lanes.lane import LeafSpec
from .._lanes.watch import Watch


class Operation(ABC):
    """Built on the caller's thread, where it refuses bad arguments, and then run as a lane's `Task`."""

    terms: Mapping[str, str] = MappingProxyType({})

    # For the flight recorder, which needs only the first few.
    leaves: Sequence[LeafSpec] = ()
    leaf_count = 0

    # For autograd. Of the inputs, only those that it is to follow require grad.
    is_differentiable: ClassVar[bool] = False
    inputs: Sequence[torch.Tensor] = ()
    outputs: Sequence[torch.Tensor] = ()  # once it has run: the tensors of its result that must require grad

    @abstractmethod
    def communicate(self, watch: Watch) -> None: ...

    def result(self) -> Any:
        return None

    def finish(self, result: Any) -> Any:
        """What is left to do, if there are `outputs`, once they have joined the graph."""
        return result
