"""Checks of torch.distributed's less common calls, on whichever default group the 4 ranks have."""

import functools
import operator
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager, _get_default_store

from ..internals import sync
from ..oracle import assert_same, reduced, sample

# Newer versions of torch have renamed these, and warn about the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

BITWISE = {dist.ReduceOp.BAND: operator.and_, dist.ReduceOp.BOR: operator.or_, dist.ReduceOp.BXOR: operator.xor}


def bits(rank):
    return torch.tensor([0b1100 + rank, 37 * rank + 5] * 40_000, dtype=torch.int32)


def sparse(rank):
    return torch.sparse_coo_tensor([[0, rank, rank]], torch.full((3, 2), rank + 1.0), (5, 2), check_invariants=True)


def less_common_calls():
    me, results = dist.get_rank(), {}
    for op in BITWISE:
        dist.all_reduce(results.setdefault(op.name, bits(me)), op)
    dist.all_reduce(summed := sparse(me))
    results["sparse"] = summed.to_dense()
    dist.all_reduce(shaped := torch.arange(6.0).view([(6,), (2, 3), (3, 2), (1, 6, 1)][me]))
    results["shapes"] = shaped.flatten()

    pair = [torch.full((2,), me + 1.0), torch.full((1, 3), 10.0 * me)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        gathered = results["gathered"] = [[torch.empty_like(each) for each in pair] for _ in range(4)]
        dist.all_gather_coalesced(gathered, pair)
        dist.all_reduce_coalesced(pair, async_op=True).wait()
    with _coalescing_manager(async_ops=True) as manager:
        for each in pair:
            dist.all_reduce(each)
    manager.wait()
    results["coalesced"] = pair

    received = [torch.zeros(1), torch.zeros(1)]
    works = [dist.isend(torch.tensor([me + tag / 2]), me ^ 1, tag=tag) for tag in (7, 7 + 2**20)]
    works += [dist.irecv(each, me ^ 1, tag=tag) for each, tag in zip(received, (7 + 2**20, 7), strict=True)]
    results["tags"] = [work.wait() for work in works] and received
    return results


def expected_of_less_common_calls():
    results = {op.name: functools.reduce(combine, map(bits, range(4))) for op, combine in BITWISE.items()}
    return results | {
        "sparse": sum(sparse(rank).to_dense() for rank in range(4)),
        "shapes": 4 * torch.arange(6.0),
        "gathered": [[torch.full((2,), rank + 1.0), torch.full((1, 3), 10.0 * rank)] for rank in range(4)],
        "coalesced": [torch.full((2,), 40.0), torch.full((1, 3), 240.0)],
        "tags": [torch.tensor([(dist.get_rank() ^ 1) + tag / 2]) for tag in (7 + 2**20, 7)],
    }


def check_flat_collectives():
    """Small and large; in place, as FSDP calls them; overlapping otherwise; and into memory with gaps."""
    me = dist.get_rank()
    for count, dtype in [(3, torch.int16), (100_003, torch.float32), (70_000, torch.bfloat16)]:
        wholes = [sample(rank, (4 * count,), dtype) for rank in range(4)]
        gathered = torch.cat([each.chunk(4)[rank] for rank, each in enumerate(wholes)])
        summed = reduced(wholes, "sum").chunk(4)[me]
        all_gather_single(x := wholes[me].clone(), x.chunk(4)[me])
        assert_same(x, gathered)
        all_gather_single(x := torch.zeros(4 * count, 2, dtype=dtype)[:, 0], wholes[me].chunk(4)[me])
        assert_same(x, gathered)
        for place in (me, 3 - me):
            x = wholes[me].clone()
            reduce_scatter_single(x.chunk(4)[place], x, async_op=True).wait()
            assert_same(x.chunk(4)[place], summed)


def check_any_source():
    me, group = dist.get_rank(), dist.new_group([1, 2, 3])
    if me in (1, 3):
        for number in range(3):
            dist.send(torch.tensor([me, number]), 2, group, tag=5)
    elif me == 2:
        places = torch.zeros(6, 2, dtype=torch.int64)
        dist.recv(places[0], 3, group, tag=5)
        sources = [3, *(dist.recv(place, group=group, tag=5) for place in places[1:4])]
        for work in [dist.irecv(place, group=group, tag=5) for place in places[4:]]:
            work.wait()
        assert places[:4, 0].tolist() == sources
        assert sorted(places.tolist(), key=lambda message: message[0]) == [[r, n] for r in (1, 3) for n in range(3)]
    dist.barrier()


def check_the_store():
    store = _get_default_store()
    store.set(f"from {dist.get_rank()}", str(dist.get_rank()))
    assert [store.get(f"from {rank}") for rank in range(4)] == [b"0", b"1", b"2", b"3"]
    dist.barrier()


def check_a_groups_own_timeout():
    group = dist.new_group([0, 1], timeout=timedelta(seconds=0.5))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"timed out after 0\.5 s: rank 1 is outside rankgroup"):
            dist.all_reduce(torch.ones(1), group=group)
    sync()
