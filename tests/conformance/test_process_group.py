"""torch.distributed's own calls and tools, over any backend."""

import dataclasses
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import rankgroup as rg
from rankgroup._tools.doctor_training import PROGRAMS, failure_of_abort, failure_of_training

from ..internals import communicator_of, current, sync
from ..matrix import NATURAL
from ..oracle import assert_same, sample
from ..resources import MAX_WORKERS, workers
from ..torch_backend import calls, stack
from ..torch_backend.calls import all_gather_single, reduce_scatter_single

pytestmark = [pytest.mark.ranks(4, launchers=NATURAL, restart=True), pytest.mark.tools]
without_torchs_own = pytest.mark.ranks(4, launchers=["mpirun", "horovodrun-gloo", "horovodrun-mpi"], restart=True)

TRIO = [1, 2, 3]


def part(sender, receiver=0):
    return sample(4 * sender + receiver, (2, 3))


@pytest.mark.parametrize("async_op", [False, True])
def test_every_call_gives_what_torchs_does(async_op):
    def call(function, output, *arguments, **options):
        work = function(*arguments, **options, group=group, async_op=async_op)
        assert (work.wait() and work.is_completed()) if async_op else work is None
        return output

    def blanks():
        return [torch.zeros(2, 3) for _ in TRIO]

    me = rg.rank()
    if me not in TRIO:
        with pytest.raises(rg.InvalidGroupError, match="only members"):
            rg.as_process_group(TRIO)
        return
    group = rg.as_process_group([3, 1, 2])
    assert isinstance(group, dist.ProcessGroup)
    assert group is rg.as_process_group(TRIO)
    assert (dist.get_rank(group), dist.get_world_size(group), rg.Group(group).ranks) == (me - 1, 3, (1, 2, 3))
    everyones, outgoing, incoming = [part(r) for r in TRIO], [part(me, r) for r in TRIO], [part(r, me) for r in TRIO]

    assert_same(call(dist.all_reduce, x := part(me), x, dist.ReduceOp.MAX), torch.stack(everyones).amax(0))
    assert_same(call(dist.broadcast, x := part(me), x, 3), part(3))
    call(dist.reduce, x := part(me), x, 2)
    assert torch.equal(x, sum(everyones)) or me != 2
    assert_same(call(dist.all_gather, xs := blanks(), xs, part(me)), everyones)
    assert_same(call(all_gather_single, x := torch.zeros(6, 3), x, part(me)), torch.cat(everyones))
    assert_same(call(dist.gather, xs := blanks() if me == 2 else None, part(me), xs, 2), everyones if me == 2 else None)
    assert_same(call(dist.scatter, x := part(0), x, outgoing if me == 3 else None, 3), part(3, me))
    assert_same(call(dist.all_to_all_single, x := torch.zeros(6, 3), x, torch.cat(outgoing)), torch.cat(incoming))
    is_old_gloo = rg.backend() == "torch" and torch.__version__ < "2.13"  # which may lack the forms that take lists
    if not is_old_gloo:
        assert_same(call(dist.all_to_all, xs := blanks(), xs, outgoing), incoming)
    if not async_op:  # Gloo's own have no is_completed
        assert_same(call(reduce_scatter_single, x := part(0), x, torch.cat(outgoing)), sum(incoming))
        if not is_old_gloo:
            assert_same(call(dist.reduce_scatter, x := part(0), x, outgoing), sum(incoming))
    call(dist.barrier, None)

    dist.all_gather_object(objects := [None] * 3, {"rank": me}, group=group)
    assert objects == [{"rank": rank} for rank in TRIO]
    after, before, x = me % 3 + 1, (me - 2) % 3 + 1, torch.zeros(2, 3)
    ring = [dist.P2POp(dist.isend, part(me), after, group), dist.P2POp(dist.irecv, x, before, group)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_same(x, part(before))


@pytest.mark.parametrize("hook", [None, fp16_compress_hook], ids=["plain", "hook"])
def test_ddp_with_buffers_buckets_and_unused_parameters(hook):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    torch.manual_seed(rg.rank())
    group, model = rg.as_process_group(), Model(nn.Linear(3, 2), nn.BatchNorm1d(2).eval(), nn.Linear(1, 1))
    ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-5, find_unused_parameters=True)
    if hook:
        ddp.register_comm_hook(group, hook)
    ddp(torch.full((1, 3), 4.0 * rg.rank())).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, torch.full((2, 3), 6.0), rtol=1e-3, atol=0)
    assert model[2].weight.grad is None
    assert len({each.item() for each in rg.all_gather(model[2].weight.detach())}) == 1


def test_ddp_communicates_while_backward_goes_on():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    group, reduced = rg.as_process_group(), []
    ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-6, find_unused_parameters=True)

    def reduce_bucket(state, bucket):
        reduced.append(dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future())
        return reduced[-1].then(lambda future: future.value()[0])

    def hold_back(gradient):
        """Rank 0 has not begun, so a bucket that blocked would never let the others get here."""
        if rg.rank() > 0:
            assert not reduced[0].done()
            sync()
        reduced[0].wait()

    ddp.register_comm_hook(None, reduce_bucket)
    model[0].weight.register_hook(hold_back)
    loss = ddp(torch.ones(1, 2)).sum()
    if rg.rank() == 0:
        sync()
    loss.backward()
    assert len(reduced) == 2


def test_ddp_joins_uneven_inputs():
    model = nn.Linear(1, 1, bias=False)
    ddp = DistributedDataParallel(model, process_group=rg.as_process_group())
    with ddp.join(divide_by_initial_world_size=False):
        for _ in range(1 + rg.rank() % 2):
            model.zero_grad()
            ddp(torch.tensor([float(rg.rank())])).sum().backward()
    assert model.weight.grad == 2 or rg.rank() % 2 == 0  # the mean of ranks 1 and 3


def test_it_is_as_lenient_as_torchs_own():
    me, world = rg.rank(), rg.as_process_group()
    dropped = dist.all_gather(gathered := [torch.zeros(2, 3) for _ in range(4)], part(me), async_op=True)
    if rg.backend() == "torch":
        dropped.wait()  # Gloo has two workers
    dist.barrier()
    assert_same(gathered, [part(rank) for rank in range(4)])

    dist.broadcast(x := torch.ones(1) if me else torch.tensor(7.0), 0)
    dist.all_reduce(flags := torch.tensor([me == 2, False]))
    assert (x.item(), flags.tolist()) == (7, [True, False])
    world.allreduce(x := torch.tensor([me]), op=dist.ReduceOp.MAX).wait()
    world.reduce(y := torch.tensor([me]), 1).wait()
    assert x == 3
    assert y == 6 or me != 1

    early = dist.all_reduce(x, async_op=True) if me == 0 else None
    if early:
        with pytest.raises(RuntimeError, match="timed out"):
            early.wait(timedelta(seconds=0.01))
    sync()
    (early or dist.all_reduce(x, async_op=True)).wait()
    assert x == 12


def test_each_group_keeps_its_messages_apart():
    me, world = rg.rank(), rg.as_process_group()
    made, larger = dist.new_group([1, 3]), dist.new_group([0, 1, 3])
    if me % 2 == 0:
        assert made == dist.GroupMember.NON_GROUP_MEMBER
        return
    groups, numbers = [world, rg.as_process_group([1, 3]), made, larger], torch.arange(4) * (me == 3)
    if me == 3:
        works = [dist.isend(numbers[index], 1, groups[index]) for index in (0, 1, 2, 3)]
    else:
        works = [dist.irecv(numbers[index], 3, groups[index]) for index in (3, 2, 1, 0)]
    for work in works:
        work.wait()
    dist.all_reduce(numbers, group=made)
    assert numbers.tolist() == [0, 2, 4, 6]
    dist.destroy_process_group(made)


def test_groups_of_the_same_ranks_each_have_their_own_order():
    rg.as_process_group()
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    if rg.rank() < 2:
        values = [torch.tensor([1.0]), torch.tensor([100.0]), torch.tensor([5.0])]
        calls = [
            lambda: dist.all_reduce(values[0], group=groups[0], async_op=True),
            lambda: dist.all_reduce(values[1], group=groups[1], async_op=True),
            lambda: rg.all_reduce_(values[2], group=[0, 1], async_op=True),
        ]
        for work in [call() for call in calls[:: 1 if rg.rank() else -1]]:
            work.wait()
        assert [each.item() for each in values] == [2, 200, 10]

        rg.Group([0, 1]).free()  # on Horovod, all three share a process set
        dist.destroy_process_group(groups[0])
        dist.all_reduce(values[1], group=groups[1])
        assert values[1] == 400


@without_torchs_own
def test_destroying_a_group_releases_it_and_futures_start_no_thread_each():
    rg.as_process_group()
    group = dist.new_group([0, 1, 2, 3])
    dist.barrier(group=group)
    communicator = communicator_of(range(4), "group1")
    if rg.rank() == 0:
        sync()
    futures = [dist.all_reduce(torch.ones(2), group=group, async_op=True).get_future() for _ in range(50)]
    seen = workers()
    if rg.rank() > 0:
        sync()
    assert [future.wait()[0].tolist() for future in futures] == [[4, 4]] * 50
    assert len(seen | workers()) <= MAX_WORKERS

    dist.destroy_process_group(group)
    deadline = time.monotonic() + 30
    while communicator.connection is not None:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@without_torchs_own
def test_an_error_in_a_work_that_is_dropped_becomes_a_warning():
    rg.as_process_group()
    with pytest.warns(RuntimeWarning, match="disagree on value"):  # noqa: PT031
        dist.all_reduce(torch.ones(2 + rg.rank()), async_op=True)
        dist.barrier()


@without_torchs_own
def test_two_ranks_that_both_wait_for_a_send_are_told_so():
    rg.as_process_group()
    other = rg.rank() ^ 1
    rg.send_recv(None, other, other)
    job = current.job()
    job.settings = dataclasses.replace(job.settings, timeout=0.3)
    with pytest.raises(rg.Error, match="This is a deadlock"):
        dist.send(torch.ones(1), other)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_doctors_training_steps(name):
    if name == "FSDP2" and torch.__version__ < "2.7":
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    assert failure_of_training(PROGRAMS[name], torch.device("cpu")) is None
    assert "gradients are wrong" in failure_of_training(lambda model, *_: (rg.barrier(), model)[1], torch.device("cpu"))


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
def test_the_doctors_abort():
    assert failure_of_abort(torch.device("cpu")) is None


@without_torchs_own
def test_a_destroyed_group_is_refused():
    group = rg.as_process_group([rg.rank()])
    dist.destroy_process_group(group)
    with pytest.raises(rg.GroupBrokenError, match="has been destroyed"):
        group.barrier()


def test_dtensor_on_a_mesh():
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    rg.as_process_group()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "addends"))
    spread = DTensor.from_local(part(rg.rank()), mesh, [Shard(0), Partial()])
    whole = spread.redistribute(placements=[Shard(1), Shard(0)]).full_tensor()
    assert torch.equal(whole, torch.cat([part(0) + part(1), part(2) + part(3)]))


@pytest.mark.soak
def test_torchmetrics():
    from torchmetrics import CatMetric, MeanSquaredError

    if rg.rank() in TRIO:
        error, seen = (each(process_group=rg.as_process_group(TRIO)) for each in (MeanSquaredError, CatMetric))
        error.update(torch.zeros(rg.rank()), torch.full((rg.rank(),), float(rg.rank())))
        seen.update(torch.full((rg.rank(),), float(rg.rank())))
        assert (error.compute().item(), seen.compute().tolist()) == (6, [1, 2, 2, 3, 3, 3])


@pytest.mark.ranks(1, 4, launchers=NATURAL, init=None)
def test_it_lasts_until_free_or_shutdown():
    rg.init()
    alone = rg.Group([rg.rank()])
    first = rg.as_process_group(alone)
    assert dist.get_world_size() == rg.world_size()
    alone.free()
    if rg.world_size() > 1:
        with pytest.raises(rg.InvalidGroupError, match="destroyed"):
            rg.Group(first)
        assert rg.as_process_group(alone) is not first
    rg.shutdown()
    assert not dist.is_initialized()


@without_torchs_own
def test_what_is_wrong_is_an_error():
    group, x = rg.as_process_group(), torch.ones(2)
    with pytest.raises(TypeError, match="a bitwise and takes integers and bools"):
        dist.all_reduce(x, dist.ReduceOp.BAND, group=group)
    with pytest.raises(ValueError, match=r"all_gather on .*: the output is float32\[3\], but the result is 4 x "):
        all_gather_single(torch.ones(3), x, group=group)
    with pytest.raises(rg.MismatchError):
        dist.all_reduce(torch.ones(1 + rg.rank()))
    ddp = DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="the members disagree on the collective"):
        rg.barrier() if rg.rank() == 2 else ddp(x).sum().backward()


@without_torchs_own
@pytest.mark.routine_under("mpirun")
def test_the_rest_of_what_gloo_has():
    rg.as_process_group()
    assert_same(calls.less_common_calls(), calls.expected_of_less_common_calls())
    calls.check_flat_collectives()
    calls.check_any_source()
    calls.check_the_store()
    calls.check_a_groups_own_timeout()


@pytest.mark.ranks(4, launchers=["mpirun"], restart=True)
@pytest.mark.parametrize("name", ["checkpoint", "logging_thread"])
def test_tools_that_look_closer_at_the_group(name, tmp_path):
    rg.as_process_group()
    getattr(stack, name)(tmp_path)
