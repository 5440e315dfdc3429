import numpy as np
import pytest
import torch

import rankgroup as rg

from ..internals import sync
from ..matrix import STATIC, groups_for
from ..oracle import BULK, DTYPES, Pair, assert_same, my_groups, noise, sample

pytestmark = [pytest.mark.ranks(1, 3, 4, groups=STATIC), pytest.mark.basic, pytest.mark.tensors, pytest.mark.staged]
both_routes = pytest.mark.parametrize("scale", [1, BULK], ids=["small", "bulk"])


def ragged(sender, receiver, scale):
    """Differs in shape, dtype and structure. Even in bulk, some are small and some are nothing."""
    tensor = noise(sender * 10 + receiver, ((sender + receiver) % 3 * scale, 1), DTYPES[sender + receiver])
    return [tensor, {"x": tensor, "from": sender}, (f"to {receiver}", [tensor]), None][(sender + 2 * receiver) % 4]


@both_routes
def test_broadcast_from_a_world_rank(scale):
    for ranks in my_groups():
        assert_same(rg.broadcast(ragged(rg.rank(), 2, scale), group=ranks), ragged(ranks[0], 2, scale))
        for src in ranks:
            value = ragged(src, 0, scale)
            assert_same(rg.broadcast(value if rg.rank() == src else None, src, group=ranks), value)


@both_routes
def test_gathers_are_ragged_and_in_group_order(scale):
    for ranks in my_groups():
        mine, expected = ragged(rg.rank(), 0, scale), [ragged(rank, 0, scale) for rank in ranks]
        assert_same(rg.all_gather(mine, group=ranks), expected)
        for dst, receiver in ((None, ranks[0]), (ranks[-1], ranks[-1])):
            assert_same(rg.gather(mine, dst, group=ranks), expected if rg.rank() == receiver else None)


@both_routes
def test_scatter(scale):
    for ranks in my_groups():
        for src, sender in ((None, ranks[0]), (ranks[-1], ranks[-1])):
            values = [ragged(sender, rank, scale) for rank in ranks] if rg.rank() == sender else None
            assert_same(rg.scatter(values, src, group=ranks), ragged(sender, rg.rank(), scale))


@both_routes
def test_all_to_all(scale):
    for ranks in my_groups():
        result = rg.all_to_all([ragged(rg.rank(), rank, scale) for rank in ranks], group=ranks)
        assert_same(result, [ragged(rank, rg.rank(), scale) for rank in ranks])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gathers_join_along_a_dim(dim):
    def piece(rank):
        return sample(rank, (rank + 1, 2, 3)).movedim(0, dim)

    for ranks in my_groups():
        joined = torch.cat([piece(rank) for rank in ranks], dim)
        mine, expected = Pair(piece(rg.rank()), [piece(rg.rank()).numpy()]), Pair(joined, [joined.numpy()])
        assert_same(rg.all_gather(mine, dim=dim, group=ranks), expected)
        assert_same(rg.gather(mine, ranks[-1], dim=dim, group=ranks), expected if rg.rank() == ranks[-1] else None)


@pytest.mark.ranks(4)
def test_what_is_empty_adds_nothing_to_a_join():
    filled = torch.tensor([[1, 2]], dtype=torch.int16)
    mine = [None, {"x": filled}, {"x": torch.tensor([])}, {"x": filled * 3}][rg.rank()]
    assert_same(rg.all_gather(mine, dim=1), {"x": torch.tensor([[1, 2, 3, 6]], dtype=torch.int16)})
    assert_same(rg.all_gather(torch.empty(0, 3), dim=0), torch.empty(0, 3))
    assert_same(rg.all_gather(torch.empty(0, rg.rank()), dim=0), torch.empty(0, 0))
    assert_same(rg.all_gather(torch.empty(0), dim=2), torch.empty(0))
    assert rg.all_gather(None, dim=0) is None


@pytest.mark.ranks(4)
@pytest.mark.only_on("cpu")  # it expects CPU results, or a message that describes them
def test_scalars_join_as_tensors_of_length_one():
    rank = rg.rank()
    mine = [rank, rank / 10, rank > 1, torch.tensor(rank, dtype=torch.int8), np.float32(rank), 0.1 if rank else 2**40]
    expected = [
        torch.tensor([0, 1, 2, 3]),
        torch.tensor([0, 0.1, 0.2, 0.3], dtype=torch.float64),
        torch.tensor([False, False, True, True]),
        torch.tensor([0, 1, 2, 3], dtype=torch.int8),
        np.arange(4, dtype=np.float32),
        torch.tensor([2**40, 0.1, 0.1, 0.1], dtype=torch.float64),
    ]
    assert_same(rg.all_gather(mine, dim=0), expected)


@pytest.mark.ranks(3, 4, groups=STATIC)
def test_barrier_waits_for_the_last_member():
    ranks = groups_for(rg.world_size())[2]
    early = rg.barrier(group=ranks, async_op=True) if rg.rank() in ranks[:-1] else None
    sync()
    assert early is None or not early.done()
    sync()
    assert (early.wait() if early else rg.barrier(group=ranks)) is None


@pytest.mark.ranks(3, 4, groups=STATIC)
@pytest.mark.parametrize("async_op", [False, True])
def test_a_non_member_may_call_and_does_not_communicate(async_op):
    ranks = groups_for(rg.world_size())[1]
    if rg.rank() in ranks:
        return
    value, options = torch.ones(2), {"group": ranks, "async_op": async_op}
    for function in (rg.all_reduce, rg.all_reduce_, rg.broadcast, rg.broadcast_):
        result = function(value, **options)
        assert (result.wait() if async_op else result) is value
    results = [each(value, **options) for each in (rg.reduce, rg.reduce_scatter, rg.all_gather, rg.gather)]
    results += [rg.scatter(None, **options), rg.all_to_all(None, **options), rg.barrier(**options)]
    assert [result.wait() if async_op else result for result in results] == [None] * 7
    assert_same(value, torch.ones(2))
