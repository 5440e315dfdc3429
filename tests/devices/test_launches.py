"""The order and the number of NCCL's launches."""

import contextlib

import pytest
import torch

import rankgroup as rg
from rankgroup._api.dispatch import CallBuilder
from rankgroup._collectives.move import AllGather
from rankgroup._communicator import operation

from ..internals import LIMITS, communicator_of, polled, sync, with_limits
from ..oracle import assert_same, tiny_limits
from .probes import IS_FAKE, never_waiting_for_the_device, recorded_launches

pytestmark = [pytest.mark.ranks(4, launchers=["torchrun", "mpirun-torch"]), pytest.mark.only_on("fake", "cuda")]


def connect(*groups):
    for ranks in groups:
        rg.all_reduce_(torch.ones(1), group=ranks)


@pytest.mark.parametrize("first", ["all_reduce", "broadcast"])  # rank 0 cannot know what the broadcast will bring
def test_a_call_whose_members_are_ready_launches_after_an_earlier_one_on_another_group(first):
    connect([0, 1], [0, 2])
    x, me = torch.ones(3), rg.rank()

    def call_first():
        if first == "all_reduce":
            return rg.all_reduce(x, group=[0, 1], async_op=True)
        return rg.broadcast(x * 2 if me else None, 1, group=[0, 1], async_op=True)

    with recorded_launches() as launches:
        works = [call_first()] if me == 0 else []
        works += [rg.all_reduce(x, group=[0, 2], async_op=True)] if me in (0, 2) else []
        if me == 0:
            assert polled(lambda: works[1]._pending.call.met)(30)
        assert rg.all_reduce(torch.ones(1, device="cpu"), group=[0, 3]).item() == 1 + (me in (0, 3))  # it does not wait
        assert me != 0 or not launches
        sync()
        works += [call_first()] if me == 1 else []
        for work in works:
            assert_same(work.wait(), x * 2)
    if me == 0:
        transports = [communicator_of(ranks).connection.nccl for ranks in ([0, 1], [0, 2])]
        assert [each.transport for each in launches] == transports


def test_sync_and_async_calls_on_overlapping_groups_launch_in_program_order():
    groups = [[0, 1, 2, 3], [0, 1], [1, 2, 3], [3, 0]]
    connect(*groups)
    turns = torch.randint(4, (40,), generator=torch.Generator().manual_seed(0), device="cpu").tolist()
    mine = [groups[turn] for turn in turns if rg.rank() in groups[turn]]
    tensors = [torch.ones(2) for _ in mine]
    with recorded_launches() as launches:
        works = [rg.all_reduce_(x, group=mine[n], async_op=n % 7 != 6) for n, x in enumerate(tensors)]
        results = [each.wait() if isinstance(each, rg.Work) else each for each in works]
    assert [each.transport for each in launches] == [communicator_of(g).connection.nccl for g in mine]
    assert [each[0].item() for each in results] == [len(ranks) for ranks in mine]


CALLS = {
    "broadcast_": (lambda x: rg.broadcast_(x), ["broadcast"]),
    "broadcast": (lambda x: rg.broadcast(x), ["broadcast"]),
    "all_reduce_": (lambda x: rg.all_reduce_(x), ["allreduce"]),
    "all_reduce_ of a list": (lambda x: rg.all_reduce_(x.chunk(50), "mean"), ["allreduce"]),
    "all_reduce": (lambda x: rg.all_reduce(x), ["allreduce"]),
    "bfloat16": (lambda x: rg.all_reduce_(x.view(torch.bfloat16)), ["alltoall", "_allgather_base"]),
    "reduce_scatter": (lambda x: rg.reduce_scatter(x), ["alltoall"]),
    "all_gather, joined": (lambda x: rg.all_gather(x, dim=0), ["_allgather_base"]),
    "all_gather, small": (lambda x: rg.all_gather(x[:100]), ["_allgather_base"]),
    "all_gather": (lambda x: rg.all_gather(x), ["alltoall"]),
    "all_to_all": (lambda x: rg.all_to_all([x] * 4), ["alltoall"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_whole_chunk_takes_few_launches(name):
    call, expected = CALLS[name]
    assert LIMITS.device_chunk == 256 << 20
    connect(None)
    scaled_down = with_limits(chunk=16 << 10, device_chunk=256 << 10)
    with scaled_down if IS_FAKE else contextlib.nullcontext(), recorded_launches() as launches:
        call(torch.ones((256 << 10 if IS_FAKE else LIMITS.device_chunk) // 4))
    assert [each.name for each in launches] == expected


def test_what_has_to_be_packed_goes_in_chunks():
    def value(rank):
        return [torch.arange(3000) + rank, torch.full((70,), rank)]

    connect(None)
    with tiny_limits(chunk=12_000), recorded_launches() as launches:
        assert_same(rg.all_gather(value(rg.rank())), [value(rank) for rank in range(4)])
    assert len(launches) == 7


def test_the_host_never_waits_for_the_device():
    connect(None)
    x = torch.ones(8, 4, requires_grad=True)
    rows, columns = rg.Layout(None, rg.Shard(0)), rg.Layout(None, rg.Shard(1))
    half, counts = x.detach().bfloat16(), x.detach().int()
    with never_waiting_for_the_device():
        results = [rg.all_reduce(x, op) for op in ("sum", "mean", "max", "prod")]
        results += [rg.reduce_scatter(x), rg.broadcast(x), rg.scatter([x] * 4), *rg.all_to_all([x] * 4)]
        results += [rg.all_gather(x, dim=1), rg.all_gather({"x": x}, dim=0, async_op=True).wait()["x"]]
        results += [rg.redistribute(x, rows, columns)]
        sum(each.sum() for each in results).backward()
        rg.all_reduce_([half.T, counts], deterministic=True)
        rg.broadcast_([half, counts], async_op=True).wait()
    assert x.grad is not None
    assert_same(half, torch.full_like(half, 4))


@pytest.mark.ranks(4, launchers=["mpirun"])
@pytest.mark.on_mpi
def test_the_mpi_backend_uses_nccl_too():
    with recorded_launches() as launches:
        assert_same(rg.all_reduce(torch.ones(5), group=[3, 1, 2, 0]), torch.full((5,), 4.0))
    assert launches


@pytest.mark.only_on("fake")  # only it can be made to do this
def test_nccl_connects_on_the_tensors_own_device(monkeypatch):
    group = [rg.rank() % 2, rg.rank() % 2 + 2]
    rg.Group(group).free()
    monkeypatch.setattr(operation, "current_device", lambda local_rank: torch.device("fake", 1))
    rg.all_reduce_(x := torch.ones(5), group=group)
    assert communicator_of(group).connection.nccl.device == x.device


def test_members_whose_outputs_lie_differently_launch_the_same_collectives():
    connect(None)
    x = torch.full((1000,), float(rg.rank()))
    outputs = torch.zeros(4000).chunk(4) if rg.rank() == 0 else [torch.zeros(1000) for _ in range(4)]
    with tiny_limits(chunk=8000), recorded_launches() as launches:
        CallBuilder("all_gather", None, None, async_op=False).run(AllGather([x], [[each] for each in outputs]))
    assert len({tuple(names) for names in sync([each.name for each in launches])}) == 1
    assert_same(torch.cat(outputs), torch.arange(4.0).repeat_interleave(1000))


def test_an_all_gather_on_the_host_holds_up_no_launch():
    assert not AllGather([x := torch.ones(1, device="cpu")], [[x]]).may_launch
