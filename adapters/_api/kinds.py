"""Which operation each public collective runs."""

from typing import Any

from .._arguments import read_flag
from .._collectives.barrier import Barrier
from .._communicator.operation import Operation
from .._values.in_place import all_reduce_in_place, broadcast_in_place
from .._values.move import AllToAllValues, BroadcastValue, GatherValues, ScatterValues
from .._values.reduce import ReduceScatterValue, ReduceValue
from .dispatch import CallBuilder, Collective


def _all_reduce(call: CallBuilder, value: Any, deterministic: Any) -> Operation:
    return ReduceValue(value, call.op, None, deterministic=read_flag(deterministic, "deterministic"))


def _reduce(call: CallBuilder, value: Any, deterministic: Any) -> Operation:
    return ReduceValue(value, call.op, call.root, deterministic=read_flag(deterministic, "deterministic"))


def _reduce_scatter(call: CallBuilder, value: Any, deterministic: Any, dim: Any, sizes: Any) -> Operation:
    deterministic = read_flag(deterministic, "deterministic")
    return ReduceScatterValue(value, call.op, dim, sizes, call.group, deterministic=deterministic)


def _broadcast(call: CallBuilder, value: Any) -> Operation:
    return BroadcastValue(value, call.root, call.group, allow_pickle=call.allow_pickle)


def _all_gather(call: CallBuilder, value: Any, dim: Any) -> Operation:
    return GatherValues(value, None, dim, allow_pickle=call.allow_pickle)


def _gather(call: CallBuilder, value: Any, dim: Any) -> Operation:
    return GatherValues(value, call.root, dim, allow_pickle=call.allow_pickle)


def _scatter(call: CallBuilder, values: Any) -> Operation:
    return ScatterValues(values, call.root, call.group, allow_pickle=call.allow_pickle)


def _all_to_all(call: CallBuilder, values: Any) -> Operation:
    return AllToAllValues(values, len(call.group.ranks), allow_pickle=call.allow_pickle)


def _all_reduce_in_place(call: CallBuilder, tensors: Any, deterministic: Any) -> Operation:
    deterministic = deterministic is not False and read_flag(deterministic, "deterministic")
    return all_reduce_in_place(tensors, call.op, deterministic=deterministic, checks=call.checks)


def _broadcast_in_place(call: CallBuilder, tensors: Any) -> Operation:
    return broadcast_in_place(tensors, call.root, checks=call.checks)


ALL_REDUCE = Collective("all_reduce", _all_reduce, returns_input=True)
REDUCE = Collective("reduce", _reduce, "dst")
REDUCE_SCATTER = Collective("reduce_scatter", _reduce_scatter)
BROADCAST = Collective("broadcast", _broadcast, "src", returns_input=True)
ALL_GATHER = Collective("all_gather", _all_gather)
GATHER = Collective("gather", _gather, "dst")
SCATTER = Collective("scatter", _scatter, "src")
ALL_TO_ALL = Collective("all_to_all", _all_to_all)
BARRIER = Collective("barrier", lambda call, nothing: Barrier())
ALL_REDUCE_IN_PLACE = Collective("all_reduce_", _all_reduce_in_place, is_in_place=True, returns_input=True)
BROADCAST_IN_PLACE = Collective("broadcast_", _broadcast_in_place, "src", is_in_place=True, returns_input=True)
