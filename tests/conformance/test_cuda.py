"""CUDA tensors: through NCCL on torch where each rank has its own GPU, and through the host otherwise."""

import pytest
import torch

import rankgroup as rg

from ..oracle import BULK, OPS, assert_same, my_groups, reduced, sample

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.ranks(1, 4),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def value(rank, count):
    return [sample(rank, (count,)).cuda(), sample(rank, (count,), torch.bfloat16).cuda(), sample(rank, (3,))]


@pytest.mark.parametrize("count", [5, BULK])
def test_cuda_and_cpu_leaves_together(count):
    for ranks in my_groups():
        mine, inputs = value(rg.rank(), count), [value(rank, count) for rank in ranks]
        assert mine[0].device == rg.device()
        for op in OPS:
            columns = zip(*inputs, strict=True)
            expected = [reduced([each.cpu() for each in column], op).to(column[0].device) for column in columns]
            assert_same(rg.all_reduce(mine, op, group=ranks), expected)
        assert_same(rg.all_gather(mine, group=ranks), inputs)
        assert_same(rg.broadcast(mine, group=ranks), inputs[0])
        assert_same(rg.broadcast_(mine, ranks[-1], group=ranks), inputs[-1])


def test_an_async_call_follows_its_input_and_precedes_its_use():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        work = rg.all_reduce(torch.ones(BULK, device="cuda") * 2, async_op=True)
    assert work.wait().sum().item() == 2 * BULK * rg.world_size()


@pytest.mark.parametrize("count", [5, BULK])
def test_messages(count):
    after, before = (rg.rank() + 1) % rg.world_size(), (rg.rank() - 1) % rg.world_size()
    assert_same(rg.send_recv(value(rg.rank(), count), after, before), value(before, count))


def test_gradients_and_redistribution():
    size, x = rg.world_size(), torch.ones(2, 4, device="cuda", requires_grad=True)
    columns = rg.redistribute(rg.all_reduce(x), rg.Layout(None, rg.Shard(0)), rg.Layout(None, rg.Shard(1)))
    assert_same(columns.detach(), torch.full((2 * size, 4 // size), float(size), device="cuda"))
    columns.sum().backward()
    assert_same(x.grad, torch.full_like(x, size))
