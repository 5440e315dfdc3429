import pytest
import torch

import rankgroup as rg

from ..matrix import STATIC
from ..oracle import BULK, assert_same, assert_usable, each_op, my_groups, reduced, reducible, sample, tiny_limits

pytestmark = [pytest.mark.ranks(1, 4), pytest.mark.basic, pytest.mark.tensors]
both_routes = pytest.mark.parametrize("count", [6, BULK], ids=["small", "bulk"])


def model(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    layers[1].weight = layers[0].weight
    return layers


@pytest.mark.ranks(1, 3, 4, groups=STATIC)
@both_routes
def test_in_place_on_groups(count):
    for ranks in my_groups():
        mine = sample(rg.rank(), (count,))
        assert rg.all_reduce_(mine, group=ranks) is mine
        assert_same(mine, reduced([sample(rank, (count,)) for rank in ranks], "sum"))
        for src, sender in ((None, ranks[0]), (ranks[-1], ranks[-1])):
            mine = sample(rg.rank(), (count,))
            assert rg.broadcast_(mine, src, group=ranks) is mine
            assert_same(mine, sample(sender, (count,)))


@each_op
def test_every_dtype_that_the_op_keeps(op):
    kept, changed = [], []
    for dtype in reducible(op):
        expected = reduced([sample(rank, (100,), dtype) for rank in range(rg.world_size())], op)
        (kept if expected.dtype is dtype else changed).append((sample(rg.rank(), (100,), dtype), expected))
    with tiny_limits():
        rg.all_reduce_([mine for mine, _ in kept], op)
    assert_same(*zip(*kept, strict=True))
    for mine, _ in changed:
        with pytest.raises(TypeError, match="use all_reduce"):
            rg.all_reduce_(mine, op)
    assert_usable()


def test_parameters_gradients_and_state_dicts():
    mine = model(rg.rank())
    rg.broadcast_(mine.state_dict())
    assert_same(mine.state_dict(), model(0).state_dict())

    mine[1].bias.grad = torch.ones(5)
    rg.all_reduce_(parameter.grad for parameter in mine.parameters())  # the other gradients are None
    assert_same(mine[1].bias.grad, torch.full((5,), float(rg.world_size())))

    assert len(rg.all_reduce_(mine.parameters())) == 4
    assert_same(mine[0].weight.detach(), model(0)[0].weight.detach() * rg.world_size())
    assert all(parameter.is_leaf and parameter.requires_grad for parameter in mine.parameters())


@both_routes
def test_shared_memory_is_reduced_once(count):
    tied, overlapped = torch.ones(count), torch.ones(count + 2, dtype=torch.float64)
    with tiny_limits(chunk=max(count, 16)):
        rg.all_reduce_([tied, overlapped[:-2], tied.detach(), {"again": tied}, overlapped[2:], overlapped[:1]])
    assert_same(tied, torch.ones(count) * rg.world_size())
    assert_same(overlapped, torch.ones(count + 2, dtype=torch.float64) * rg.world_size())


@both_routes
def test_storage_outside_a_view_is_not_touched(count):
    inputs = [sample(rank, (count, 3)) for rank in range(rg.world_size())]
    mine, expected = inputs[rg.rank()].clone(), inputs[rg.rank()].clone()
    rg.all_reduce_(mine[:, 1])
    rg.broadcast_(mine[1:-1, 2], src=len(inputs) - 1)
    expected[:, 1], expected[1:-1, 2] = reduced(inputs, "sum")[:, 1], inputs[-1][1:-1, 2]
    assert_same(mine, expected)


def test_an_expanded_tensor_takes_a_result_that_it_can_hold():
    base = torch.tensor([1.0, 5.0])
    rg.all_reduce_(base[:1].expand(3))
    assert_same(base, torch.tensor([rg.world_size(), 5.0]))


@pytest.mark.ranks(4)
def test_an_expanded_tensor_refuses_a_result_that_it_cannot_hold():
    if rg.rank() == 1:
        with pytest.raises(ValueError, match="share memory"):
            rg.all_reduce_(torch.zeros(1).expand(3))
    else:
        assert_same(rg.all_reduce_(torch.arange(3.0)), torch.arange(3.0) * 3)
    assert_usable()


def test_none_is_returned_as_it_is():
    assert rg.all_reduce_(None) is None
    assert rg.broadcast_(None) is None
