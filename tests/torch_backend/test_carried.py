"""What a program may rely on with Gloo or NCCL, beyond the values of plain calls."""

import contextlib
import gc
import operator
import signal
import time
import warnings
import weakref
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import rankgroup as rg
from rankgroup import _thread_pool

from ..internals import USES_SHARED_MEMORY, current, polled, sync
from ..resources import segments
from .calls import all_gather_single, reduce_scatter_single
from .worlds import in_default_group, without_a_world

pytestmark = without_a_world


def recorded():
    return [call.name for call in current.job().communicators.recorder.recent()]


@in_default_group
def test_the_group_is_torchs_own_and_torchs_tools_see_its_calls(me):
    from torch.distributed.tensor.debug import CommDebugMode

    world = dist.group.WORLD
    assert type(world) is dist.ProcessGroup
    assert world._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=40)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with CommDebugMode() as counter, torch.profiler.profile() as profile:
            dist.all_reduce(total := torch.ones(1))
    assert (total.item(), counter.get_total_counts(), recorded()) == (4, 1, ["all_reduce_"])
    assert "c10d::allreduce_" in [event.name for event in profile.events()]


@in_default_group
def test_other_groups_are_left_alone(me):
    gloo = dist.new_group(backend="cpu:gloo")
    dist.all_reduce(total := torch.ones(1), group=gloo)
    assert (total.item(), recorded()) == (4, [])
    has_other_plugins = dist.Backend._plugins.keys() - {"RANKGROUP"}  # with any, torch gives such a group no name
    assert gloo.name() == "gloo" or has_other_plugins or torch.__version__ < "2.7"


@in_default_group
def test_subclasses_are_left_alone(me):
    class Logging(dist.ProcessGroup):
        def allreduce(self, *arguments):
            return super().allreduce(*arguments)

    group = Logging(0, 1)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, dist.ProcessGroupGloo(dist.HashStore(), 0, 1))
    assert group.allreduce([x := torch.ones(1)]).wait()
    assert group.broadcast([x]).wait()
    del group  # before the tensor: an older Gloo deadlocks if it is the last to hold one


@in_default_group
def test_a_graph_may_wait_for_a_call_whose_work_was_dropped(me):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := torch.ones(2), async_op=True)
        assert functional.wait_tensor(x).tolist() == [4, 4]


@in_default_group
def test_each_op_is_read_whoever_makes_the_call(me):
    world, x = dist.group.WORLD, torch.tensor([me + 1.0, 2])
    results = [functional.all_reduce(x, op, world) for op in ("max", "avg")]
    results += functional.all_reduce_coalesced([x, -x], "min", world)
    world.allreduce(short := x.clone(), dist.ReduceOp.PRODUCT).wait()
    assert [each.tolist() for each in [*results, short]] == [[4, 2], [2.5, 2], [1, 2], [-4, -2], [24, 16]]
    assert recorded() == ["all_reduce_"] * 4


@in_default_group
def test_nccls_own_ops(me):
    for factor in (0.5, torch.tensor([me + 1.0])):
        scaled, weights = dist._make_nccl_premul_sum(factor), 2 if isinstance(factor, float) else 10
        dist.all_reduce(x := torch.ones(2), scaled)
        reduce_scatter_single(part := torch.empty(1), whole := torch.arange(4.0), scaled, async_op=True).wait()
        assert (x.tolist(), part.item(), whole.tolist()) == ([weights] * 2, weights * me, [0, 1, 2, 3])
    dist.all_reduce(counts := torch.tensor([me, -me, 5]), dist.ReduceOp.AVG)
    assert counts.tolist() == [1, -1, 5]


@in_default_group
def test_what_only_gloo_has_is_checked_and_left_to_it(me):
    both = [torch.ones(1), torch.full((1,), 10.0)]
    dist.group.WORLD.allreduce(both).wait()
    assert torch.cat(both).tolist() == [44, 44]
    with pytest.raises(rg.MismatchError):
        dist.group.WORLD.allreduce([torch.ones(1 + me), torch.ones(1 + me)])


@in_default_group
def test_tensors_that_wrap_or_lack_their_data(me):
    pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_gather(everyones := [torch.empty(2) for _ in range(4)], pending)
    assert torch.cat(everyones).tolist() == [4] * 8
    if torch.__version__ >= "2.7":  # the first with kernels for these
        import torch.distributed._tools.fake_collectives as _  # noqa: F401
        from torch._subclasses import FakeTensorMode

        if me == 0:
            with FakeTensorMode():
                all_gather_single(torch.empty(8), torch.ones(2))
            dist.all_reduce(torch.ones(2, device="meta"))
    assert recorded() == ["all_reduce_", "all_gather"]


@in_default_group
def test_autograd_and_autocast_do_not_notice(me):
    for count in (4, 400_000):
        loss = torch.ones(count, requires_grad=True).exp()  # whose backward needs its result
        dist.all_reduce(loss.detach())
        dist.reduce(loss.detach(), 0)
        dist.broadcast(loss.detach(), 0)
        loss.sum().backward()
        with torch.autocast("cpu"):
            dist.reduce_scatter(half := torch.empty(count).half(), [torch.ones(count).half()] * 4)
        assert half.eq(4).all()


@in_default_group
def test_ddps_built_in_hook(me):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    model(torch.full((1, 2), float(me))).sum().backward()
    assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
    assert recorded()[-1] == "all_reduce_"


@in_default_group
def test_a_call_sees_the_result_of_an_async_one_before_it(me):
    parts, part, whole = [torch.full((2,), rank + 1.0) for rank in range(4)], torch.empty(2), torch.empty(8)
    if me == 0:
        sync()  # so that the others' calls are all still queued
    works = [dist.all_reduce(each, async_op=True) for each in parts]
    works += [dist.reduce_scatter(part, parts, async_op=True)]
    works += [dist.all_reduce(part, dist._make_nccl_premul_sum(2.0), async_op=True)]
    works += [all_gather_single(whole, part, async_op=True)]
    if me:
        sync()
    works[-1].wait()
    assert whole.tolist() == [2 * 160] * 8


@in_default_group
def test_outputs_that_are_one_tensor_draw_one_warning(me):
    with pytest.warns(UserWarning, match="all_gather: some outputs are the same memory") as caught:  # noqa: PT031
        for _ in range(2):
            dist.all_gather([torch.zeros(2)] * 4, torch.ones(2))
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("count", [3, 200_000])
@in_default_group
def test_a_receive_takes_a_shorter_message_but_not_a_longer_one(me, count):
    if me % 2 == 0:
        for _ in range(2):
            dist.send(torch.ones(count), me + 1)
        return
    dist.recv(room := torch.zeros(count + 5), me - 1)
    assert room.tolist() == [1] * count + [0] * 5
    with pytest.raises(RuntimeError, match="the output is float32"):
        dist.recv(torch.zeros(count - 1), me - 1)


@in_default_group
def test_a_timeout_counts_from_the_wait_and_may_be_changed(me):
    group, x = dist.new_group(), torch.ones(3)
    dist.barrier(group)
    dist.send(x, me + 1, group) if me % 2 == 0 else dist.recv(x, me - 1, group)  # connecting may take longer
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timedelta(seconds=0.5), group)
    if me == 1:
        works = [dist.irecv(x[:1], 0, group), dist.irecv(x[1:2], group=group, tag=1)]
        works.append(dist.all_reduce(x[2:], group=group, async_op=True))
        time.sleep(1)
    sync()
    if me == 0:
        works = [dist.isend(x[:1] + tag + 1, 1, group, tag) for tag in (0, 1)]
    if me != 1:
        works = [*(works if me == 0 else ()), dist.all_reduce(x[2:], group=group, async_op=True)]
    assert polled(lambda: all(work.is_completed() for work in works[::-1]))(30)
    assert all(work.wait() for work in works)
    assert x.tolist() == ([2, 3, 4] if me == 1 else [1, 1, 4])
    if me == 0:
        with pytest.raises(RuntimeError, match=r"timed out after 0\.5 s"):
            dist.all_reduce(x, group=group, async_op=True).wait()


@in_default_group
def test_a_signal_handlers_call_runs_after_the_pending_one(me):
    def save(*_):
        in_handler.copy_(functional.all_reduce(in_handler + me, "max", dist.group.WORLD))
        dist.all_reduce(in_handler)

    total, in_handler, previous = torch.ones(1), torch.full((1,), 10.0), signal.signal(signal.SIGUSR1, save)
    pid = sync(psutil.Process().pid)[0]
    if me == 1:  # once rank 0 waits
        assert polled(lambda: current.job().communicators.control.agent.collect_reports([0])[0]["calls"])(30)
        psutil.Process(pid).send_signal(signal.SIGUSR1)
    dist.all_reduce(total)
    if me:
        save()
    assert polled(lambda: in_handler == 52)(30)
    signal.signal(signal.SIGUSR1, previous)
    assert total == 4


@pytest.mark.parametrize("handler", ["Python's", "the program's"])
@pytest.mark.parametrize("earlier_calls", [0, 3])
@in_default_group
def test_an_interrupted_call_is_finished_first_unless_it_is_stuck(me, handler, earlier_calls):
    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupt_rank_0():
        assert polled(lambda: current.job().communicators.control.agent.collect_reports([0])[0]["calls"])(30)
        psutil.Process(pid).send_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler if handler == "Python's" else interrupt)
    pid, x = sync(psutil.Process().pid)[0], torch.ones(1)
    for _ in range(earlier_calls):
        dist.all_reduce(torch.ones(1))
    sync()
    if me == 1:
        interrupt_rank_0()
    with pytest.raises(KeyboardInterrupt) if me == 0 else contextlib.nullcontext():
        dist.all_reduce(x)
    assert x == 4
    dist.barrier()
    sync()
    if me == 0 and earlier_calls:
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(x)
    elif me == 1 and earlier_calls:
        interrupt_rank_0()
    sync()
    if me and earlier_calls:
        with contextlib.suppress(rg.Error):  # the group is broken, or the call is still pending
            dist.all_reduce(x)
    signal.signal(signal.SIGINT, previous)


@in_default_group
def test_destroyed_groups_leave_nothing(me):
    def use_a_group(*, breaks=False):
        group, x = dist.new_group(timeout=timedelta(seconds=0.3 if breaks else 40)), torch.ones(1)
        if not breaks:
            dist.all_reduce(x, group=group)
            dist.send(x, me + 1, group) if me % 2 == 0 else dist.recv(x, me - 1, group)
        elif me == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                dist.recv(x, 1, group)
        sync()
        dist.destroy_process_group(group)

    def held():
        gc.collect()
        _thread_pool.stop()
        process = psutil.Process()
        return process.num_fds(), process.num_threads(), sum(segments()), len(current.job().communicators.current())

    dist.barrier()
    before = held()
    for turn in range(5):
        use_a_group(breaks=turn == 4)
    assert polled(lambda: all(map(operator.le, held(), before)), longest_sleep=0.1)(30), f"{before} became {held()}"


@in_default_group
def test_no_work_keeps_a_tensor_that_the_program_has_dropped(me):
    x = torch.ones(1)
    reduced = functional.all_reduce(x, "sum", dist.group.WORLD).wait()
    dist.all_reduce(x, async_op=True)
    dist.barrier()
    storages = [weakref.ref(each.untyped_storage()) for each in (x, reduced)]
    del x, reduced
    assert polled(lambda: not any(each() for each in storages))(30)


@pytest.mark.skipif(not USES_SHARED_MEMORY, reason="other senders have to be asked")
@in_default_group
def test_a_receive_from_any_source_asks_nobody_for_a_sender_on_its_host(me, monkeypatch):
    for turn in range(2):
        sync()
        if me:
            dist.send(torch.tensor([me]), 0)
            continue
        if turn:
            monkeypatch.setattr(current.job().communicators.control.agent, "read_and_ask", lambda *_: [])
        places = [torch.zeros(1, dtype=torch.int64) for _ in range(3)]
        assert [dist.recv(place) for place in places] == torch.cat(places).tolist()
        assert sorted(torch.cat(places).tolist()) == [1, 2, 3]
