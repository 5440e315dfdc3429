"""The collectives.

Each docstring defines its function by an expression in `values`, the members' inputs in group order.
All take `group` (the world by default), `timeout`, and `async_op`, which returns a `Work` instead.
`src` and `dst` are world ranks, and default to the group's first.
"""

from collections.abc import Iterable
from typing import Any

from .._waiting import Timeout
from . import kinds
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
    return kinds.ALL_REDUCE.call(value, group, timeout, async_op, op, None, deterministic)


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
    return kinds.REDUCE.call(value, group, timeout, async_op, op, dst, deterministic)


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
    return kinds.REDUCE_SCATTER.call(value, group, timeout, async_op, op, None, deterministic, dim, sizes)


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
    return kinds.BROADCAST.call(value, group, timeout, async_op, root=src)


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
    return kinds.ALL_GATHER.call(value, group, timeout, async_op, "sum", None, dim)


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
    return kinds.GATHER.call(value, group, timeout, async_op, "sum", dst, dim)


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
    return kinds.SCATTER.call(values, group, timeout, async_op, root=src)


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
    return kinds.ALL_TO_ALL.call(values, group, timeout, async_op)


def barrier(*, group: GroupLike = None, timeout: Timeout | None = None, async_op: bool = False) -> Any:
    """Return once every member has called it."""
    return kinds.BARRIER.call(None, group, timeout, async_op)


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
    return kinds.ALL_REDUCE_IN_PLACE.call(tensors, group, timeout, async_op, op, None, deterministic)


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
    return kinds.BROADCAST_IN_PLACE.call(tensors, group, timeout, async_op, root=src)
