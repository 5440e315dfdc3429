"""Reading torch.distributed's meshes, placements and ops where a program passes them to us."""

import enum
import sys
from typing import Any

import torch.distributed as dist


class BitwiseOp(enum.Enum):
    """What a `ProcessGroup` passes for these members of `ReduceOp`. rankgroup's own calls do not offer them."""

    BAND = "bitwise and"
    BOR = "bitwise or"
    BXOR = "bitwise xor"


def unwrap_mesh(candidate: Any) -> Any:
    """A `DeviceMesh`'s ranks, as a tensor. Anything else as it is."""
    return candidate.mesh if isinstance(candidate, dist.DeviceMesh) else candidate


def read_placement(candidate: Any) -> tuple[str, Any] | None:
    """The name of one of DTensor's placements, and its argument. Their subclasses mean something else."""
    module = sys.modules.get("torch.distributed.tensor")
    for name, argument in (("Shard", "dim"), ("Replicate", ""), ("Partial", "reduce_op")):
        if type(candidate) is getattr(module, name, None):
            return name.lower(), getattr(candidate, argument, None)
    return None


def read_op(candidate: object) -> str | None:
    """The name of a `ReduceOp` member."""
    kind = candidate.op if type(candidate) is dist.ReduceOp else candidate  # type: ignore[attr-defined]
    return str(kind.name) if isinstance(kind, dist.ReduceOp.RedOpType) else None
