"""The collectives.

Each docstring defines its function by an expression in `values`, the members' inputs in group order.
All take `group` (the world by default), `timeout`, and `async_op`, which returns a `Work` instead.
`src` and `dst` are world ranks, and default to the group's first.
"""

from collections.abc import Iterable
from typing import Any

from .._arguments import read_flag
from .._collectives.barrier import Barrier
from .._values.in_place import all_reduce_in_place, broadcast_in_place
from .._values.move import AllToAllValues, BroadcastValue, GatherValues, ScatterValues
from .._values.reduce import ReduceScatterValue, ReduceValue
from .._waiting import Timeout
from .dispatch import CallBuilder
from .group import GroupLike


def all_reduce(
    value: Any,
    op: object = "sum",
    *,
    group: GroupLike = None,
    deterministic: bool = False,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """`op(stack(values), dim=0)` for each leaf, on every member. A non-member gets its input back.

    `op` is "sum", "mean", "min", "max" or "prod". With `deterministic`, floats are accumulated in group
    order, and so are bit-identical on every backend. Members that differ in `op`, structure, shape or
    dtype all get `MismatchError`.

        all_reduce({"n": rank() + 1}, group=[0, 2])    # {"n": 4} on ranks 0 and 2
    """
    with CallBuilder("all_reduce", group, timeout, async_op, op=op) as call:
        if not call.is_member:
            return call.skip(value)
        return call.run(ReduceValue(value, call.op, None, deterministic=read_flag(deterministic, "deterministic")))


def reduce(
    value: Any,
    dst: int | None = None,
    *,
    op: object = "sum",
    group: GroupLike = None,
    deterministic: bool = False,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """What `all_reduce` gives, on `dst`; None elsewhere.

    reduce(rank() + 1, dst=2, group=[0, 2])    # None on rank 0, 4 on rank 2
    """
    with CallBuilder("reduce", group, timeout, async_op, op=op, root=("dst", dst)) as call:
        if not call.is_member:
            return call.skip()
        return call.run(ReduceValue(value, call.op, call.root, deterministic=read_flag(deterministic, "deterministic")))


def reduce_scatter(
    value: Any,
    op: object = "sum",
    *,
    dim: int = 0,
    sizes: Iterable[int] | None = None,
    group: GroupLike = None,
    deterministic: bool = False,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """`all_reduce(value).split(sizes, dim)[g.rank]` for each leaf.

    Without `sizes` it cuts as `torch.chunk` does, and members left over get empty parts. Numbers and 0-d
    leaves go to every member whole.

        reduce_scatter(torch.arange(3), group=[0, 2])    # [0, 2] on rank 0, [4] on rank 2
    """
    with CallBuilder("reduce_scatter", group, timeout, async_op, op=op) as call:
        if not call.is_member:
            return call.skip()
        deterministic = read_flag(deterministic, "deterministic")
        return call.run(ReduceScatterValue(value, call.op, dim, sizes, call.group, deterministic=deterministic))


def broadcast(
    value: Any,
    src: int | None = None,
    *,
    group: GroupLike = None,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """A copy of `src`'s value, on every member; the others may pass None. A non-member gets its input back.

    broadcast(f"from {rank()}", src=2, group=[0, 2])    # "from 2" on ranks 0 and 2
    """
    with CallBuilder("broadcast", group, timeout, async_op, root=("src", src)) as call:
        if not call.is_member:
            return call.skip(value)
        return call.run(BroadcastValue(value, call.root, call.group, allow_pickle=call.allow_pickle))


def all_gather(
    value: Any,
    *,
    dim: int | None = None,
    group: GroupLike = None,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """`values` on every member; or with `dim`, `torch.cat(values, dim)` for each leaf.

    Without `dim` the values may differ in every way. With it, None and empty leaves add nothing, a number
    or 0-d leaf has length 1, and values that do not fit together give every member `MismatchError`.

        all_gather(rank(), group=[2, 0])                           # [2, 0] on ranks 0 and 2
        all_gather(torch.ones(rank() + 1), dim=0, group=[2, 0])    # four ones
    """
    with CallBuilder("all_gather", group, timeout, async_op) as call:
        if not call.is_member:
            return call.skip()
        return call.run(GatherValues(value, None, dim, allow_pickle=call.allow_pickle))


def gather(
    value: Any,
    dst: int | None = None,
    *,
    dim: int | None = None,
    group: GroupLike = None,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """What `all_gather` gives, on `dst`; None elsewhere.

    gather(rank(), group=[2, 0])    # [2, 0] on rank 2, None on rank 0
    """
    with CallBuilder("gather", group, timeout, async_op, root=("dst", dst)) as call:
        if not call.is_member:
            return call.skip()
        return call.run(GatherValues(value, call.root, dim, allow_pickle=call.allow_pickle))


def scatter(
    values: Iterable[Any] | None,
    src: int | None = None,
    *,
    group: GroupLike = None,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """Item `g.rank` of `src`'s list, which has one for each member; the others may pass None.

    scatter(["a", "b"], src=0, group=[2, 0])    # "a" on rank 2, "b" on rank 0
    """
    with CallBuilder("scatter", group, timeout, async_op, root=("src", src)) as call:
        if not call.is_member:
            return call.skip()
        return call.run(ScatterValues(values, call.root, call.group, allow_pickle=call.allow_pickle))


def all_to_all(
    values: Iterable[Any] | None,
    *,
    group: GroupLike = None,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """Item `g.rank` of each member's list, which has one for each member.

    all_to_all([(rank(), 0), (rank(), 2)], group=[0, 2])    # [(0, 2), (2, 2)] on rank 2
    """
    with CallBuilder("all_to_all", group, timeout, async_op) as call:
        if not call.is_member:
            return call.skip()
        return call.run(AllToAllValues(values, len(call.group.ranks), allow_pickle=call.allow_pickle))


def barrier(*, group: GroupLike = None, timeout: Timeout | None = None, async_op: bool = False) -> Any:
    """Return once every member has called it."""
    call = CallBuilder("barrier", group, timeout, async_op)
    return call.run(Barrier()) if call.is_member else call.skip()


def all_reduce_(
    tensors: Any,
    op: object = "sum",
    *,
    group: GroupLike = None,
    deterministic: bool = False,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """`all_reduce` in place, on a tensor or any nest or iterable of them, which it returns.

    It skips None, treats a tied tensor once and ignores autograd. It raises `TypeError` where the result
    would have another dtype, as the mean of integers does.

        all_reduce_((p.grad for p in model.parameters()), "mean")
    """
    with CallBuilder("all_reduce_", group, timeout, async_op, op=op, is_in_place=True) as call:
        if not call.is_member:
            return call.skip(tensors)
        deterministic = deterministic is not False and read_flag(deterministic, "deterministic")
        return call.run(all_reduce_in_place(tensors, call.op, deterministic=deterministic, checks=call.checks))


def broadcast_(
    tensors: Any,
    src: int | None = None,
    *,
    group: GroupLike = None,
    timeout: Timeout | None = None,
    async_op: bool = False,
) -> Any:
    """Overwrite `tensors`, taken as by `all_reduce_`, with `src`'s, and return them.

    broadcast_(model.state_dict(), src=0)
    """
    with CallBuilder("broadcast_", group, timeout, async_op, root=("src", src), is_in_place=True) as call:
        if not call.is_member:
            return call.skip(tensors)
        return call.run(broadcast_in_place(tensors, call.root, checks=call.checks))
