"""What a reduction or a broadcast works out from the dtypes and shapes of its tensors.

A training loop repeats the same shapes, so plans are cached. A plan holds nothing that can differ between two such
calls: no addresses, strides or `requires_grad`.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec
import torch

from .._cache import Cache
from .._communicator.call import Fields, LeafSpec, Leaves
from .arithmetic import result_dtype
from .tensors import DTYPES, Spec, describe_counts, describe_spec

NUMBER = "number"


class Bucket(NamedTuple):
    """Tensors of one dtype, all on the host or all on the accelerator, which are reduced as one."""

    dtype: torch.dtype
    result_dtype: torch.dtype
    on_device: bool
    indices: Sequence[int]  # among the call's tensors
    nbytes: int


class Plan(msgspec.Struct):
    fields: Fields
    leaves: Leaves
    buckets: Sequence[Bucket]
    order: Sequence[int]  # the tensors' indices, bucket by bucket
    host_bytes: float  # infinite if any tensor is on the accelerator, since those are never sent eagerly
    has_device_tensors: bool


class Nested(Protocol):
    """The containers that hold a call's tensors."""

    structure: list[Hashable]

    def outline(self, descriptions: Iterable[str]) -> str: ...


_plans: Cache[Plan] = Cache()


def plan_for(
    specs: tuple[Spec | str, ...],
    op: str = "",
    deterministic: bool = False,
    nest: Nested | None = None,
    *,
    compares_shapes: bool = True,
) -> Plan:
    """`specs` has a spec for each leaf that is to be sent as a tensor, and a description of each other leaf.

    Without `compares_shapes` the members need only agree on dtypes and counts, as with NCCL and MPI.
    """
    key = (tuple(nest.structure) if nest else None, specs, op, deterministic, compares_shapes)
    if plan := _plans.get(key):
        return plan
    of_tensors = [spec for spec in specs if not isinstance(spec, str)]
    if not compares_shapes:
        outline = describe_counts(of_tensors)
    else:
        outline = nest.outline(describe(specs)) if nest else describe(specs)[0]
    fields = {"value": outline, "op": op, "deterministic": "True" if deterministic else ""}
    leaves = [_recorded(spec) for spec in specs if spec == NUMBER or not isinstance(spec, str)]
    buckets = buckets_of(of_tensors, op)
    plan = Plan(
        tuple((field, text) for field, text in fields.items() if text),
        Leaves.of(leaves),
        buckets,
        [index for bucket in buckets for index in bucket.indices],
        sum(math.inf if bucket.on_device else bucket.nbytes for bucket in buckets),
        any(bucket.on_device for bucket in buckets),
    )
    return _plans.put(key, plan, 300 * (len(specs) + len(nest.structure if nest else ())) + 2 * len(outline))


def buckets_of(specs: Sequence[Spec], op: str) -> list[Bucket]:
    """The widest dtypes come first, so that no bucket is misaligned in a message."""
    groups: dict[tuple[torch.dtype, bool], list[int]] = {}
    for index, (kind, dtype, _) in enumerate(specs):
        groups.setdefault((DTYPES[dtype], kind not in ("cpu", "numpy")), []).append(index)
    return [
        Bucket(
            dtype,
            result_dtype(dtype, op) if op else dtype,
            on_device,
            indices,
            dtype.itemsize * sum(specs[index][2].numel() for index in indices),
        )
        for (dtype, on_device), indices in sorted(groups.items(), key=lambda item: -item[0][0].itemsize)
    ]


def describe(specs: Sequence[Spec | str]) -> list[str]:
    return [spec if isinstance(spec, str) else describe_spec(spec) for spec in specs]


def _recorded(spec: Spec | str) -> LeafSpec:
    return (NUMBER, "", ()) if isinstance(spec, str) else ("cpu" if spec[0] == "numpy" else spec[0], *spec[1:])
