"""A call as the dispatcher shows it, in one form for all of c10d's operators and all versions of torch."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
import torch

from ...torch import private

Tensors: TypeAlias = Sequence[torch.Tensor]


class Kind(NamedTuple):
    name: str  # as in errors and traces
    agreed: Literal["outputs", "inputs", "dtype", ""] = ""  # the tensors that all members pass alike
    is_by_member: bool = False  # whether those are a list with one for each member
    is_coalesced: bool = False  # several tensors otherwise mean several devices, which only Gloo still has


KINDS = {
    "allreduce_": Kind("all_reduce_", "outputs"),
    "allreduce_coalesced_": Kind("all_reduce_", "outputs", is_coalesced=True),
    "broadcast_": Kind("broadcast_", "outputs"),
    "reduce_": Kind("reduce", "outputs"),
    "allgather_": Kind("all_gather", "outputs", is_by_member=True),
    "allgather_coalesced_": Kind("all_gather", "inputs", is_by_member=True, is_coalesced=True),
    "_allgather_base_": Kind("all_gather", "outputs"),
    "allgather_into_tensor_coalesced_": Kind("all_gather", "outputs", is_coalesced=True),
    "gather_": Kind("gather", "dtype", is_by_member=True),
    "gather_into_tensor_": Kind("gather", "dtype"),
    "scatter_": Kind("scatter", "dtype", is_by_member=True),
    "reduce_scatter_": Kind("reduce_scatter", "inputs", is_by_member=True),
    "_reduce_scatter_base_": Kind("reduce_scatter", "inputs"),
    "reduce_scatter_tensor_coalesced_": Kind("reduce_scatter", "inputs", is_coalesced=True),
    "alltoall_": Kind("all_to_all", "dtype", is_by_member=True, is_coalesced=True),
    "alltoall_base_": Kind("all_to_all", "dtype"),
    "barrier": Kind("barrier"),
    "monitored_barrier_": Kind("barrier"),
    "send": Kind("send"),
    "recv_": Kind("recv"),
    "recv_any_source_": Kind("recv"),
}

_ROOTS = {"broadcast_": "src", "scatter": "src", "reduce": "dst", "gather": "dst"}

_FLATTEN: dict[str, Callable[[Any], Tensors]] = {
    "Tensor": lambda tensor: () if tensor is None else (tensor,),
    "List[Tensor]": tuple,
    "List[List[Tensor]]": lambda lists: [*chain.from_iterable(lists)],
}


class Request(msgspec.Struct):
    kind: Kind
    arguments: dict[str, Any]  # by their names in the operator's schema; those that have their defaults may be missing
    outputs: Tensors  # a call in place has the same object for both
    inputs: Tensors
    is_from_python: bool  # and so returns its Work to Python, and not to torch's C++
    is_async: bool
    is_message: bool
    timeout: float  # in seconds, or 0 if the call has none of its own
    op: str | None = ""  # the name of a `ReduceOp`, or None if it cannot be read
    factor: Any = None  # of a PREMUL_SUM

    def root(self, ranks: Sequence[int]) -> tuple[str, int] | None:
        """The name of the argument, and its value as a world rank."""
        if (root := self.arguments.get("root_rank")) is None:
            return None
        if not 0 <= root < len(ranks):
            raise ValueError(
                f"{self.kind.name}: the root must be a rank of the group, 0 to {len(ranks) - 1}, got {root}"
            )
        return _ROOTS.get(self.kind.name, "root"), ranks[root]


def reader_for(schema: Any) -> Callable[[Sequence[Any]], Request]:
    """An operator's outputs come first, then its inputs if they differ, then its group, and then the rest."""
    operator = schema.name.partition("::")[2]
    kind = KINDS.get(operator, Kind(operator))
    names = [each.name.replace("asyncOp", "async_op") for each in schema.arguments]
    last, is_message, caller = names.index("process_group") - 1, "tag" in names, private.caller
    least_timeout = 0 if operator == "monitored_barrier_" else 1  # for the others, 0 means that there is none
    outputs_of, inputs_of = (_FLATTEN.get(str(schema.arguments[index].type), lambda _: ()) for index in (0, last))

    def read(given: Sequence[Any]) -> Request:
        # Taken, or it would be applied to a call that a signal handler makes in the middle of this one.
        from_python, caller.given = caller.given, None
        arguments, outputs = dict(zip(names, given, strict=False)), outputs_of(given[0])
        inputs = inputs_of(given[last]) if last else outputs
        is_async, milliseconds = arguments.get("async_op", True), arguments.get("timeout", -1)
        timeout = (milliseconds or 1) / 1000 if milliseconds >= least_timeout else 0.0
        request = Request(kind, arguments, outputs, inputs, from_python is not None, is_async, is_message, timeout)
        if "reduce_op" in arguments:
            request.op, request.factor = private.read_boxed_op(arguments["reduce_op"], from_python)
        return request

    return read
