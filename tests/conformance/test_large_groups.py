"""The routes of groups above `LIMITS.max_small_group`, on four ranks by lowering that."""

import pytest
import torch

import rankgroup as rg

from ..internals import with_limits
from ..matrix import NATURAL
from ..oracle import BULK, OPS, assert_same, assert_usable, my_groups, reduced, reducible, sample
from ..steps import NAMES, Step, run_steps

pytestmark = [
    pytest.mark.ranks(4, launchers=NATURAL),
    pytest.mark.transport,
    pytest.mark.routine_under("python", "torchrun", "mpirun"),
]
as_if_large = with_limits(max_small_group=2, branches=2)


@as_if_large
@pytest.mark.parametrize("op", OPS)
def test_every_reduction(op):
    def value(rank):
        rounds = (torch.int64, torch.uint64) if op == "mean" else ()  # in float64, so the order would matter
        return [sample(rank, (3,), dtype) for dtype in reducible(op) if dtype not in rounds]

    for ranks in my_groups():
        expected = [reduced(column, op) for column in zip(*map(value, ranks), strict=True)]
        assert_same(rg.all_reduce(value(rg.rank()), op, group=ranks), expected)
    assert rg.all_reduce(torch.tensor(float("nan") if rg.rank() == 2 else 1.0), op).isnan()


@as_if_large
def test_numbers_and_what_requires_grad_are_merged_on_the_way():
    me = rg.rank()
    numbers = [me, 0.5 if me == 3 else 1, me > 0, 1j * me, (2**62 + 2**61) * (1 if me < 2 else -1)]
    assert_same(rg.all_reduce(numbers), [6, 3.5, 3, 6j, 0])
    assert_same(rg.all_reduce(numbers[:3], "mean"), [1.5, 0.875, 0.75])
    assert_same(rg.all_reduce(numbers[:3], "min"), [0, 0.5, False])
    assert_same(rg.all_reduce(2**62 if me < 3 else 0, "prod"), 0)
    assert rg.all_reduce(torch.tensor(2**62), "mean") == 2.0**62
    with pytest.raises(OverflowError):
        rg.all_reduce(2**62)
    result = rg.all_reduce([torch.ones(1, requires_grad=me == n) for n in (3, 4, 1)])
    assert [each.requires_grad for each in result] == [True, False, True]


@as_if_large
def test_half_precision_is_rounded_once_and_deterministic_keeps_its_order():
    assert rg.all_reduce(torch.tensor(256.0 if rg.rank() == 0 else 1.0, dtype=torch.bfloat16)) == 260
    assert rg.all_reduce(torch.tensor([1e8, 1.0, -1e8, 1.0][rg.rank()]), deterministic=True) == 1
    assert_same(
        rg.all_reduce(sample(rg.rank(), (BULK,)), "max"), reduced([sample(r, (BULK,)) for r in range(4)], "max")
    )


@as_if_large
@pytest.mark.parametrize("wrong", [None, 1])
def test_every_collective_and_every_mismatch(wrong):
    leaves = [(40, torch.int16), (400, torch.float32)]
    run_steps([Step(name, [3, 1, 0, 2], 1, "max", leaves, 7, {0, 3}, None, wrong) for name in NAMES])
    with pytest.raises(TypeError if rg.rank() == 2 else rg.MismatchError, match="cannot be reduced"):
        rg.all_reduce("text" if rg.rank() == 2 else 1)
    assert_usable()
