"""Every call, for each dtype, layout, size and aliasing, beside stock Gloo.

Gloo gets contiguous tensors that share nothing, since it gets many of the others wrong.
"""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist

from .calls import all_gather_single, reduce_scatter_single
from .worlds import default_group, without_a_world

pytestmark = without_a_world

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int8, torch.bool]
DTYPES += [torch.complex64]
SUM, MAX, PRODUCT = dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT
UNTOUCHED = 9


class Tensors:
    """Makes one call's arguments. Their values are so small that any order of reduction gives the same bits."""

    def __init__(self, dtype, rows, layout="contiguous"):
        self.dtype, self.rows, self.layout = dtype, rows, layout
        self.generator, self.gaps = torch.Generator().manual_seed(dist.get_rank()), []

    def new(self, parts=1):
        shape = (parts * self.rows, 2)
        values = torch.randint(-1, 3, shape, generator=self.generator).to(self.dtype)
        if self.layout == "transposed":
            return values.t().contiguous().t()
        if self.layout in ("offset", "strided"):
            size = (2, *shape) if self.layout == "offset" else (*shape, 2)
            gap, tensor = torch.full(size, UNTOUCHED).to(self.dtype).unbind(0 if self.layout == "offset" else 2)
            self.gaps.append(gap)
            return tensor.copy_(values)
        return values.requires_grad_() if self.layout == "parameter" and values.is_floating_point() else values

    def several(self):
        return [self.new() for _ in range(4)]

    def own_part(self, parts):
        """This rank's part of the other argument, as FSDP passes it; or a copy of that."""
        part = (parts.detach().chunk(4) if isinstance(parts, torch.Tensor) else parts)[dist.get_rank()]
        return part if self.layout == "aliased" else part.detach().clone()


def in_place(function, *arguments):
    return lambda make, **options: (x := make.new(), function(x, *arguments, **options))


def reduce(make, **options):
    work = dist.reduce(x := make.new(), 2, **options)
    return (x if dist.get_rank() == 2 else []), work  # Gloo leaves partial sums on the others


def gather(make, **options):
    everyones, x = make.several() if dist.get_rank() == 1 else None, make.new()
    return everyones or [], dist.gather(x, everyones, 1, **options)


def scatter(make, **options):
    parts = make.several()
    return (x := make.own_part(parts)), dist.scatter(x, parts if dist.get_rank() == 3 else None, 3, **options)


def uneven_all_to_all(make, **options):
    sent, received = [make.rows * (peer % 3) for peer in range(4)], [make.rows * (dist.get_rank() % 3)] * 4
    x, output = make.new(3), make.new(4 * (dist.get_rank() % 3))
    return output, dist.all_to_all_single(output, x, received, sent, **options)


def message(make, async_op, group):
    x, me = make.new(), dist.get_rank()
    return x, dist.irecv(x, me - 1, group) if me % 2 else dist.isend(x, me + 1, group)


CALLS = {
    "all_reduce": in_place(dist.all_reduce, SUM),
    "all_reduce, max": in_place(dist.all_reduce, MAX),
    "all_reduce, product": in_place(dist.all_reduce, PRODUCT),
    "all_reduce_coalesced": lambda make, **options: (xs := make.several(), dist.all_reduce_coalesced(xs, **options)),
    "broadcast": in_place(dist.broadcast, 1),
    "reduce": reduce,
    "all_gather": lambda make, **options: (xs := make.several(), dist.all_gather(xs, make.own_part(xs), **options)),
    "all_gather_single": lambda make, **options: (x := make.new(4), all_gather_single(x, make.own_part(x), **options)),
    "gather": gather,
    "scatter": scatter,
    "reduce_scatter": lambda make, **options: (
        x := make.own_part(xs := make.several()),
        dist.reduce_scatter(x, xs, **options),
    ),
    "reduce_scatter_single": lambda make, **options: (
        x := make.own_part(whole := make.new(4)),
        reduce_scatter_single(x, whole, **options),
    ),
    "all_to_all": lambda make, **options: (xs := make.several(), dist.all_to_all(xs, make.several(), **options)),
    "all_to_all_single": lambda make, **options: (x := make.new(4), dist.all_to_all_single(x, make.new(4), **options)),
    "all_to_all_single, uneven": uneven_all_to_all,
    "send and recv": message,
}


def outcome(call, make, group, async_op):
    with torch.no_grad():
        result, work = call(make, group=group, async_op=async_op)
        if work is not None:
            work.wait()
        assert all(gap.eq(torch.tensor(UNTOUCHED).to(gap.dtype)).all() for gap in make.gaps)
        return [each.resolve_conj() for each in ([result] if isinstance(result, torch.Tensor) else result)]


@pytest.mark.parametrize(
    ("rows", "dtypes"), [(3, DTYPES), (40_001, [torch.float32, torch.bfloat16])], ids=["3", "many"]
)
def test_every_call_gives_what_gloo_gives(rows, dtypes, tmp_path):
    layouts, modes = ["contiguous", "offset", "transposed", "strided", "parameter", "aliased"], itertools.count()
    compared = set()
    with default_group(tmp_path, "gloo"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        ours = dist.new_group(backend="rankgroup")
        for (name, call), dtype in itertools.product(CALLS.items(), dtypes):
            try:
                expected = outcome(call, Tensors(dtype, rows), None, async_op=False)
            except (RuntimeError, ValueError):  # torch or Gloo refuses it, on every rank
                continue
            compared.add(name)
            next(modes)  # so that each layout gets both modes
            for layout in layouts:
                found = outcome(call, Tensors(dtype, rows, layout), ours, async_op=next(modes) % 2 == 1)
                torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=f"{name}, {dtype}, {layout}")
    lacking = {"reduce_scatter", "all_to_all"} if torch.__version__ < "2.13" else set()
    assert compared >= CALLS.keys() - lacking
