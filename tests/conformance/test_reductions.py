import functools
import math
import operator

import numpy as np
import pytest
import torch
from torch.distributed import ReduceOp

import rankgroup as rg

from ..internals import sync
from ..matrix import STATIC
from ..oracle import (
    BULK,
    FLOATS,
    HALVES,
    INTEGERS,
    assert_same,
    assert_usable,
    each_op,
    my_groups,
    reduced,
    reducible,
    sample,
)

pytestmark = [pytest.mark.ranks(1, 4), pytest.mark.basic, pytest.mark.tensors]
everywhere = pytest.mark.ranks(1, 3, 4, groups=STATIC)
both_routes = pytest.mark.parametrize("padding", [0, BULK], ids=["small", "bulk"])


def routed(value, padding):
    """With enough beside it, a value is reduced in chunks, where the backend's own arithmetic may be used."""
    return [value, torch.zeros(padding, dtype=torch.uint8)]


@everywhere
def test_members_get_the_sum_and_the_world_still_works():
    for ranks in my_groups():
        total = rg.all_reduce(torch.tensor([10.0 ** rg.rank()]), group=ranks)
        assert_same(total, torch.tensor([float(sum(10**rank for rank in ranks))]))
    assert_usable()


@both_routes
@each_op
def test_every_dtype(op, padding):
    # Integers are random bits, so sums and products overflow, and uint64 passes the sign bit.
    def value(rank):
        return {str(dtype): sample(rank, (7, 19), dtype) for dtype in reducible(op)}

    for ranks in (each for each in my_groups() if len(each) != 2):
        inputs = [value(rank) for rank in ranks]
        result, _ = rg.all_reduce(routed(value(rg.rank()), padding), op, group=ranks)
        assert_same(result, {key: reduced([each[key] for each in inputs], op) for key in result})
        assert list(result) == list(inputs[0])


@both_routes
def test_integers_wrap_but_their_mean_does_not(padding):
    count = rg.world_size()
    tops = {dtype: torch.iinfo(dtype).max for dtype in INTEGERS}
    value = [torch.tensor([top] * 67, dtype=dtype) for dtype, top in tops.items()]
    sums, _ = rg.all_reduce(routed(value, padding))
    means, _ = rg.all_reduce(routed([*value, torch.tensor(rg.rank())], padding), "mean")
    for (dtype, top), total, mean in zip(tops.items(), sums, means, strict=False):
        low, span = torch.iinfo(dtype).min, 1 << 8 * dtype.itemsize
        assert total.tolist() == [(top * count - low) % span + low] * 67
        assert_same(mean, torch.full((67,), float(top), dtype=torch.float64))
    assert_same(means[-1], torch.tensor((count - 1) / 2, dtype=torch.float64))


@both_routes
def test_half_precision_is_accumulated_in_float32(padding):
    mean, _ = rg.all_reduce(routed(torch.full((33,), 60000, dtype=torch.float16), padding), "mean")
    assert_same(mean, torch.full((33,), 60000, dtype=torch.float16))
    for dtype, big in zip(HALVES, (2048, 256), strict=True):  # from which on adding 1 does nothing
        total, _ = rg.all_reduce(routed(torch.tensor([1 if rg.rank() else big], dtype=dtype), padding))
        assert_same(total, torch.tensor([big + rg.world_size() - 1], dtype=dtype))


@both_routes
@each_op
def test_nan_spreads_from_every_rank_and_position(op, padding):
    holder = torch.arange(135) % 5  # 4 is nobody
    value = [torch.where(holder == rg.rank(), math.nan, rg.rank() + 1.0).to(dtype) for dtype in FLOATS]
    numbers = [math.nan if rank == rg.rank() else 1.0 for rank in range(rg.world_size())]
    (tensors, numbers), _ = rg.all_reduce(routed((value, numbers), padding), op)
    for result in tensors:
        assert torch.equal(result.isnan(), holder < rg.world_size())
    assert all(map(math.isnan, numbers))


@pytest.mark.ranks(4)
def test_python_numbers():
    rank = rg.rank()
    value = {
        "int": rank + 1,
        "float": 0.1,
        "mixed": 2.5 if rank == 2 else rank + 1,
        "bool": rank > 0,
        "beyond float64": 2**60 + 1 if rank == 0 else 1,
    }
    expected = {
        "sum": [10, 0.1 + 0.1 + 0.1 + 0.1, 9.5, 3, 2**60 + 4],
        "mean": [2.5, (0.1 + 0.1 + 0.1 + 0.1) / 4, 2.375, 0.75, (2**60 + 4) / 4],
        "min": [1, 0.1, 1.0, False, 1],
        "max": [4, 0.1, 4.0, True, 2**60 + 1],
        "prod": [24, 0.1 * 0.1 * 0.1 * 0.1, 20.0, False, 2**60 + 1],
    }
    for op, results in expected.items():
        assert_same(rg.all_reduce(value, op), dict(zip(value, results, strict=True)))
    assert_same(rg.all_reduce(1j if rank else 2), 2 + 3j)


@pytest.mark.ranks(4)
def test_ints_beyond_int64_are_an_error():
    with pytest.raises(OverflowError, match="int64"):
        rg.all_reduce(2**62)
    assert_same(rg.all_reduce(2**63 - 1, "mean"), float(2**63))
    assert_same(rg.all_reduce([2**63 - 1, 1, -1, -(2**63)][rg.rank()]), -1)


@both_routes
def test_numpy_stays_numpy(padding):
    def value(factor):
        grid = np.arange(12).reshape(3, 4) * factor
        frozen = grid.astype(np.float32)
        frozen.flags.writeable = False
        arrays = [grid[::-1, ::2], grid.T, grid.astype(">i4"), grid.astype(np.uint16), frozen, grid * 1j, grid[:0]]
        return [*arrays, np.array(factor), np.float64(factor), np.int8(factor)]

    result, _ = rg.all_reduce(routed(value(rg.rank() + 1), padding))
    assert_same(result, value(sum(range(rg.world_size() + 1))))
    assert_same(rg.all_reduce(np.bool_(True)), np.int64(rg.world_size()))


@everywhere
@pytest.mark.parametrize("count", [131, BULK // 4], ids=["small", "bulk"])
def test_deterministic_accumulates_in_group_order(count):
    def value(rank):
        return torch.randn(count, generator=torch.Generator().manual_seed(rank)) * 10**rank

    for ranks in my_groups():
        inputs, mine = [value(rank) for rank in ranks], value(rg.rank())
        total, options = functools.reduce(operator.add, inputs), {"group": ranks, "deterministic": True}
        assert_same(rg.all_reduce(mine, **options), total)
        assert_same(rg.all_reduce(mine, "prod", **options), functools.reduce(operator.mul, inputs))
        assert_same(rg.all_reduce_(mine.clone(), "mean", **options), total / len(ranks))
        assert_same(rg.reduce(mine, **options), total if rg.rank() == ranks[0] else None)
        assert_same(rg.reduce_scatter(mine, **options), total.chunk(len(ranks))[ranks.index(rg.rank())])


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("count", [131, BULK], ids=["small", "bulk"])
def test_all_members_get_the_same_bits(count):
    mine = torch.randn(count, generator=torch.Generator().manual_seed(rg.rank()))
    for op in ("sum", "mean", "prod"):
        assert len(set(sync(rg.all_reduce(mine, op).numpy().tobytes()))) == 1


def test_spellings_of_op():
    spellings = {
        "sum": ["SUM", ReduceOp.SUM, ReduceOp(ReduceOp.SUM)],
        "mean": ["Avg", "average", ReduceOp.AVG],
        "min": ["Min", ReduceOp.MIN],
        "max": ["MAX", ReduceOp.MAX],
        "prod": ["product", ReduceOp.PRODUCT],
    }
    inputs = [sample(rank, (5,)) for rank in range(rg.world_size())]
    for op, names in spellings.items():
        for turn in range(len(names)):  # members need not spell it alike
            name = names[(turn + rg.rank()) % len(names)]
            assert_same(rg.all_reduce(inputs[rg.rank()], name), reduced(inputs, op))


@everywhere
@pytest.mark.parametrize("count", [5, BULK], ids=["small", "bulk"])
def test_reduce_goes_to_a_world_rank(count):
    for ranks in my_groups():
        expected = {"x": reduced([sample(rank, (count,)) for rank in ranks], "max"), "n": max(ranks)}
        for dst, receiver in ((None, ranks[0]), (ranks[-1], ranks[-1])):
            result = rg.reduce({"x": sample(rg.rank(), (count,)), "n": rg.rank()}, dst, op="max", group=ranks)
            assert_same(result, expected if rg.rank() == receiver else None)


@each_op
def test_reduce_scatter_cuts_as_chunk_does(op):
    shapes = [(8, 2), (5, 3), (1, 2), (0, 2), (BULK // 2 if op == "mean" else 2, 2)]

    def value(rank):
        return [sample(rank, shape) for shape in shapes] + [sample(rank, (6, 1), dtype) for dtype in reducible(op)]

    for ranks in my_groups():
        wholes = [reduced(column, op) for column in zip(*map(value, ranks), strict=True)]
        parts = [[*whole.chunk(len(ranks)), *[whole[:0]] * 3] for whole in wholes]
        expected = [each[ranks.index(rg.rank())] for each in parts]
        assert_same(rg.reduce_scatter(value(rg.rank()), op, group=ranks), expected)


@everywhere
def test_reduce_scatter_with_sizes_along_any_dim():
    for ranks in my_groups():
        sizes = [3, 0, 1, 2][: len(ranks)]
        inputs = [sample(rank, (2, sum(sizes), 3)) for rank in ranks]
        position = ranks.index(rg.rank())
        value = (inputs[position], inputs[position].numpy(), torch.tensor(1), 1.5)
        part = reduced(inputs, "sum").split(sizes, 1)[position]
        expected = (part, part.numpy(), torch.tensor(len(ranks)), 1.5 * len(ranks))
        assert_same(rg.reduce_scatter(value, dim=-2, sizes=sizes, group=ranks), expected)
