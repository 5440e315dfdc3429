"""Where Horovod hangs, aborts or refuses, and what it has no CPU version of."""

import contextlib
import dataclasses
import json
import logging.handlers
import re
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import rankgroup as rg
import rankgroup.integrations.horovod as hvd
from rankgroup.integrations.horovod import stall_inspector

from ..internals import current, harness, polled, sync
from . import initialized

everywhere = pytest.mark.ranks(4, launchers=["torchrun", "mpirun"])
impatient = pytest.mark.ranks(4, launchers=["torchrun", "mpirun"], init={"timeout": 2}, restart=True)
alone_too = pytest.mark.ranks(1, 4, launchers=["python", "torchrun"])


@impatient
@pytest.mark.routine_under("torchrun")
@pytest.mark.parametrize("is_absent", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_a_name_that_one_rank_never_submits(is_absent):
    with initialized():
        hvd.barrier()
        if hvd.rank() == 2 and not is_absent:
            with pytest.raises(hvd.HorovodInternalError):
                hvd.allreduce(torch.ones(1), name="los")
        elif hvd.rank() != 2:
            with pytest.raises(rg.PeerTimeoutError, match=r'did not submit allreduce "los') as caught:
                hvd.allreduce(torch.ones(1), name="loss")
            assert isinstance(caught.value, hvd.HorovodInternalError)
            assert list(caught.value.missing) in ([[2]] if is_absent else [[2], [0, 1, 3]]), caught.value
            with pytest.raises(rg.GroupBrokenError, match=r"until hvd\.shutdown"):
                hvd.allreduce(torch.ones(1))
        sync()
        assert rg.all_reduce(1) == 4
    with initialized():
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 4


@pytest.mark.ranks(4, launchers=["torchrun"], init=None)
def test_a_late_rank_draws_one_warning_and_is_waited_for(monkeypatch):
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", " 0.5")
    monkeypatch.setattr(logging.getLogger("rankgroup"), "handlers", [handler := logging.handlers.BufferingHandler(99)])
    with initialized():
        hvd.barrier()
        current.job().settings = dataclasses.replace(current.job().settings, timeout=0.1)  # in place of the 600 s
        handle = None if hvd.rank() == 0 else hvd.allreduce_async(torch.ones(1), name="loss")
        assert hvd.rank() != 1 or polled(lambda: handler.buffer)(30)
        sync()
        assert hvd.synchronize(handle or hvd.allreduce_async(torch.ones(1), name="loss")) == 1
        assert bool(handler.buffer) == (hvd.rank() == 1)
        for record in handler.buffer:
            assert re.search(r'allreduce "loss" .* for rank 0, .*: rank 0 is outside rankgroup', record.getMessage())


@pytest.mark.ranks(4, launchers=["torchrun"], init=None)
@pytest.mark.parametrize("across_sets", [pytest.param(False, marks=pytest.mark.soak), True])
def test_ranks_that_wait_for_each_other_get_an_error_without_a_timeout(across_sets):
    hvd.init(process_sets=[pair := hvd.ProcessSet([0, 1])])
    options = {"process_set": pair} if across_sets and hvd.rank() == 1 else {"name": f"loss{hvd.rank() == 1}"}
    with pytest.raises(hvd.HorovodInternalError) as caught:
        hvd.synchronize(hvd.allreduce_async(torch.ones(1), **options))
    hvd.shutdown()  # which ends the wait on the other process set
    assert any(re.search(r"deadlock:\n  rank \d waits for rank \d in", each) for each in sync(str(caught.value)))


@pytest.mark.ranks(4, launchers=["torchrun"], init=None)
def test_ranks_that_wait_for_a_thread_at_work_are_not_in_a_deadlock(monkeypatch):
    def evaluate():
        time.sleep(2)
        hvd.broadcast(torch.ones(1), 0, name="score")

    monkeypatch.setattr(stall_inspector, "_SECONDS_OF_DEADLOCK", 0)
    with initialized():
        if hvd.rank() == 0:
            threading.Thread(target=evaluate, daemon=True).start()
        else:
            assert hvd.broadcast(torch.zeros(1), 0, name="score") == 1
        assert hvd.allreduce(torch.ones(1), name="loss") == 1


@pytest.mark.ranks(4, launchers=["torchrun"], init=None)
def test_init_leaves_torch_distributed_alone_until_the_program_calls_ours(tmp_path):
    with initialized():
        assert not dist.is_initialized()
        dist.init_process_group("rankgroup", f"file://{tmp_path}/store", rank=hvd.rank(), world_size=4)
        dist.barrier()
        dist.destroy_process_group()
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 4
        rg.init()
        dist.all_reduce(total := torch.ones(1))
        assert total == 4


@pytest.mark.ranks(4, launchers=["torchrun"], init=None)
@pytest.mark.parametrize("first_to_stop", ["torch", "horovod"])
def test_neither_api_stops_the_other_or_waits_for_a_peer(first_to_stop, tmp_path):
    dist.init_process_group("rankgroup", f"file://{tmp_path}/store", rank=harness.number, world_size=4)
    hvd.init()
    stops = {"torch": dist.destroy_process_group, "horovod": hvd.shutdown}
    hvd.barrier()
    stops.pop(first_to_stop)()
    hvd.barrier() if first_to_stop == "torch" else dist.barrier()
    for rank in (2, 0, 1, 3):
        if harness.number == rank:
            stops.popitem()[1]()
        sync()
    assert not rg.is_initialized()


@everywhere
def test_objects_are_copies_that_autograd_does_not_follow():
    with initialized():
        weight, rank = nn.Parameter(torch.ones(1)), hvd.rank()
        loss = ((rank + 1) * weight).square().sum()
        (loss / sum(hvd.allgather_object(loss))).backward()
        assert weight.grad.item() == pytest.approx(2 * (rank + 1) ** 2 / 30)
        for received in (hvd.broadcast_object({"w": weight}, 1)["w"], *hvd.allgather_object(weight)):
            assert (type(received), received.is_leaf) == (nn.Parameter, True)
        assert [function() for function in hvd.allgather_object(lambda: rank)] == [0, 1, 2, 3]


@pytest.mark.ranks(4, launchers=["torchrun"], init={"allow_pickle": False})
def test_objects_without_pickles_are_cut_off_from_autograd_too():
    with initialized():
        assert not any(each.requires_grad for each in hvd.allgather_object(torch.ones(1, requires_grad=True) * 2))
        with pytest.raises(hvd.HorovodInternalError, match="allow_pickle"):
            hvd.allgather_object(lambda: 1)


@everywhere
def test_an_object_that_one_rank_cannot_pickle_fails_on_every_rank():
    with initialized():
        with pytest.raises(hvd.HorovodInternalError, match="cannot pickle"):
            hvd.allgather_object(threading.Lock() if hvd.rank() == 2 else None)
        assert hvd.allgather_object(hvd.rank()) == [0, 1, 2, 3]


@alone_too
@pytest.mark.parametrize("name", ["allreduce", "allgather", "broadcast", "alltoall", "reducescatter"])
def test_the_graph_keeps_neither_the_input_nor_the_result_alive(name):
    with initialized():
        weight = torch.ones(4, requires_grad=True)
        sent = weight + 1
        result = hvd.broadcast(sent, 0) if name == "broadcast" else getattr(hvd, name)(sent)
        loss = result.sum()
        storages = [StorageWeakRef(each.untyped_storage()) for each in (sent, result)]
        del sent, result
        assert [each.expired() for each in storages] == [True, True]
        loss.backward()
        assert weight.grad is not None


@everywhere
def test_a_refused_call_uses_up_no_automatic_name():
    with initialized():
        if hvd.rank() == 1:
            with pytest.raises(ValueError, match="root_rank"):
                hvd.broadcast(torch.ones(1), root_rank=9)
        assert hvd.broadcast(torch.tensor([hvd.rank() + 5.0]), root_rank=0).item() == 5


@everywhere
def test_join_returns_the_rank_that_called_it_last():
    def number_joined():
        return sum(bool(report["joined"]) for report in agent.collect_reports(range(4)).values() if report)

    with initialized():
        agent = current.job().communicators.control.agent
        for order in ([3, 2, 1, 0], [0, 3, 1, 2]):
            if hvd.rank() == order[-1]:
                assert polled(lambda: number_joined() == 3)(30)
            assert hvd.join() == order[-1]
            sync()


@impatient
def test_an_interrupt_breaks_a_blocking_operation_but_not_the_wait_for_a_handle():
    def interrupt(*_):
        with contextlib.suppress(ValueError), pytest.raises(RuntimeError, match="signal handler"):
            hvd.allreduce(torch.ones(1), name="x")  # the name is pending if a worker runs it
        raise LookupError

    def assert_interrupted(action):
        previous = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(LookupError):
            action()
        signal.signal(signal.SIGALRM, previous)

    with initialized():
        if hvd.rank() == 0:
            handle = hvd.allreduce_async(torch.ones(1), name="x")
            assert_interrupted(lambda: hvd.synchronize(handle))
        sync()
        assert (hvd.synchronize(handle) if hvd.rank() == 0 else hvd.allreduce(torch.ones(1), name="x")) == 1
        if hvd.rank() == 0:
            assert_interrupted(lambda: hvd.allreduce(torch.ones(1), name="y"))
        sync()
        with pytest.raises(hvd.HorovodInternalError, match="LookupError"):
            hvd.allreduce(torch.ones(1), name="y")


@everywhere
def test_a_mismatch_says_who_and_leaves_the_rest_of_the_round_alone():
    with initialized():
        good = hvd.allreduce_async(torch.ones(2), name="good", op=hvd.Sum)
        with pytest.raises(
            rg.MismatchError, match=r'(?s)"w".*ranks 0, 1, 2: .*\[3\].*rank 3: .*\[4\].*test_operations'
        ):
            hvd.allreduce(torch.ones(3 + (hvd.rank() == 3)), name="w")
        assert hvd.synchronize(good).tolist() == [4, 4]


@everywhere
def test_a_pending_name_cannot_be_used_again():
    with initialized():
        if hvd.rank() == 0:
            handle = hvd.allreduce_async(torch.ones(1), name="x")
            with pytest.raises(ValueError, match='"x" is still pending'):
                hvd.allreduce(torch.ones(1), name="x")
            assert not hvd.poll(handle)
        sync()
        assert (hvd.synchronize(handle) if hvd.rank() == 0 else hvd.allreduce(torch.ones(1), name="x")) == 1


@everywhere
def test_only_allreduce_runs_beside_a_rank_that_has_joined():
    with initialized():
        if hvd.rank():
            with pytest.raises(hvd.HorovodInternalError, match=r"join\(\) has been called on rank 0"):
                hvd.allgather(torch.ones(1))
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 3
        hvd.join()
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 4


@alone_too
def test_dtypes_and_strides_that_horovod_refuses():
    with initialized():
        size = hvd.size()
        for dtype in (torch.bfloat16, torch.complex64, torch.int16):
            x = torch.arange(12).reshape(3, 4).to(dtype).T
            assert torch.equal(hvd.allreduce(x, op=hvd.Sum), x * size)
            assert torch.equal(hvd.allgather(x), torch.cat([x] * size))
            assert torch.equal(hvd.reducescatter(x), x.tensor_split(size)[hvd.rank()])
        every_other = torch.ones(6)
        hvd.allreduce_(every_other[::2], op=hvd.Sum)
        assert every_other.tolist() == [size, 1] * 3
        with torch.inference_mode():
            assert hvd.allreduce_(torch.ones(1), postscale_factor=2) == 2


@alone_too
@pytest.mark.parametrize("length", [3, 300_000])
def test_empty_and_repeated_tensors_and_fewer_rows_than_ranks(length):
    with initialized():
        size, x, empty = hvd.size(), torch.arange(float(length)), torch.ones(0, 2)
        assert hvd.allreduce(empty).shape == hvd.reducescatter(empty).shape == (0, 2)
        hvd.grouped_allreduce_([x, empty, x], op=hvd.Sum)
        assert torch.equal(x, torch.arange(float(length)) * size)
        rows = torch.stack([x, x + 1], dim=1).T
        assert torch.equal(hvd.reducescatter(rows, op=hvd.Max), rows.tensor_split(size)[hvd.rank()])


@alone_too
def test_results_never_share_memory_with_the_input():
    with initialized():
        x = torch.ones(4)
        for result in (hvd.allreduce(x), hvd.allgather(x), hvd.broadcast(x, 0), hvd.alltoall(x), hvd.reducescatter(x)):
            result.zero_()
        assert x.tolist() == [1] * 4


@alone_too
def test_bad_arguments_and_what_is_missing_are_named(monkeypatch):
    monkeypatch.delenv("HOROVOD_DYNAMIC_PROCESS_SETS", raising=False)  # importing Ignite sets it
    with pytest.raises(ValueError, match=r"hvd\.init\(\)"):
        hvd.rank()
    with initialized(None):
        x = torch.ones(1)
        for error, words, action in [
            (NotImplementedError, "Adasum", lambda: hvd.allreduce(x, op=hvd.Adasum)),
            (NotImplementedError, "Adasum", lambda: hvd.DistributedOptimizer(torch.optim.SGD([x]), op=hvd.Adasum)),
            (ValueError, "process_sets='dynamic'", lambda: hvd.add_process_set([0])),
            (ValueError, "not registered", lambda: hvd.allreduce(x, process_set=hvd.ProcessSet([0]))),
            (ValueError, "hvd.broadcast: root_rank", lambda: hvd.broadcast(x, 7)),
            (ValueError, "no handle 12345", lambda: hvd.poll(12345)),
            (TypeError, "hvd.allgather: it takes tensors", lambda: hvd.allgather(1.0)),
        ]:
            with pytest.raises(error, match=words):
                action()
        assert hvd.allreduce(x) == 1
    assert not hvd.is_initialized()
    assert rg.is_initialized()


@everywhere
def test_static_sets_are_groups_too_and_our_calls_are_independent():
    even, odd, repeated = hvd.ProcessSet([2, 0]), hvd.ProcessSet([1, 3]), hvd.ProcessSet([0, 2])
    with initialized([even, odd, repeated]):
        assert [each.process_set_id for each in (even, odd, repeated)] == [1, 2, None]
        own, other = (odd, even) if hvd.rank() % 2 else (even, odd)
        calls = [lambda: hvd.allreduce_async(torch.ones(1), op=hvd.Sum), lambda: rg.all_reduce(2, async_op=True)]
        handle, work = [call() for call in calls] if hvd.rank() else [call() for call in calls[::-1]][::-1]
        assert (work.wait(), hvd.synchronize(handle)) == (8, 4)
        assert rg.all_gather(hvd.rank(), group=own) == own.ranks
        assert rg.Group(hvd.global_process_set) == rg.Group.world()
        with pytest.raises(ValueError, match=f"rank {hvd.rank()} is not in the process set"):
            hvd.allreduce(torch.ones(1), process_set=other)
    assert even.size() is None


@pytest.mark.ranks(4, launchers=["mpirun"])
def test_mpi_communicators():
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(rg.rank() % 2)
    with pytest.raises(NotImplementedError, match=r"init\(comm"):
        hvd.init(comm=half)
    own = hvd.ProcessSet(half)
    hvd.init(MPI.COMM_WORLD, [own])
    assert hvd.mpi_threads_supported()
    assert (
        hvd.allgather(torch.tensor([rg.rank()]), process_set=own).tolist()
        == own.ranks
        == [*range(4)][rg.rank() % 2 :: 2]
    )
    hvd.shutdown()
    half.Free()


@pytest.mark.ranks(4, launchers=["torchrun"], init=None)
def test_it_leaves_the_job_that_it_has_joined():
    for _ in range(2):
        with initialized():
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 4
        assert not rg.is_initialized()


@everywhere
def test_threads_submit_at_once():
    def reduce_own(thread):
        sums[thread] = [hvd.allreduce(torch.tensor(thread + i), name=str(thread), op=hvd.Sum).item() for i in range(30)]

    with initialized():
        sums, threads = {}, [threading.Thread(target=reduce_own, args=[number]) for number in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
        assert sums == {thread: [4 * (thread + i) for i in range(30)] for thread in range(3)}


@pytest.mark.ranks(4, launchers=["torchrun"])
def test_small_operations_are_fused_and_the_timeline_shows_their_names(tmp_path):
    with initialized():
        hvd.start_timeline(tmp_path / "timeline.json")
        if hvd.rank() == 0:
            sync()  # by now the others have submitted everything
        handles = [hvd.allreduce_async(torch.ones(2), name=f"t{number}") for number in range(50)]
        if hvd.rank():
            sync()
        assert all(hvd.synchronize(handle).tolist() == [1, 1] for handle in handles)
        hvd.stop_timeline()
        sync()
        events = json.loads((tmp_path / "timeline.json").read_text())
        reductions = [event["args"]["call"] for event in events if event["name"] == "hvd.allreduce"]
        assert 0 < len(reductions) < 50
        assert '"t0"' in reductions[0]
        if hvd.rank() == 0:
            with pytest.raises(FileNotFoundError):
                hvd.start_timeline(tmp_path / "absent" / "timeline.json")


@pytest.mark.ranks(4, launchers=["torchrun"])
def test_an_idle_job_makes_no_calls_and_a_removed_set_is_released(tmp_path):
    def calls():
        return len(json.loads(rg.dump_trace(tmp_path).read_text())["calls"])

    def descriptors_after_a_cycle():
        pair = hvd.add_process_set([hvd.rank(), hvd.rank() ^ 1])
        hvd.allreduce(torch.ones(1), process_set=pair)
        count = psutil.Process().num_fds()
        hvd.remove_process_set(pair)
        hvd.barrier()
        return count

    rg.shutdown()
    with initialized():
        hvd.barrier()
        before = calls()
        time.sleep(0.2)
        assert calls() == before
        counts = [descriptors_after_a_cycle() for _ in range(30)]
        assert min(counts[-10:]) <= max(counts[:10])


@alone_too
@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}])
def test_sync_batch_norm_equals_batch_norm_of_the_whole_batch(options):
    with initialized():
        torch.manual_seed(0)
        sizes = [3, 0, 1, 4][: hvd.size()]
        ours, whole = hvd.SyncBatchNorm(2, **options).double(), nn.BatchNorm2d(2, **options).double()
        for is_training in (True, True, False):
            batch, weights = torch.randn(2, sum(sizes), 2, 3, 3, dtype=torch.float64)
            batch = (batch + 100).requires_grad_()
            own = batch.detach().split(sizes)[hvd.rank()].requires_grad_()
            output, expected = ours.train(is_training)(own), whole.train(is_training)(batch)
            (output * weights.split(sizes)[hvd.rank()]).sum().backward()
            (expected * weights).sum().backward()
            torch.testing.assert_close(output, expected.split(sizes)[hvd.rank()])
            torch.testing.assert_close(own.grad, batch.grad.split(sizes)[hvd.rank()])
        torch.testing.assert_close(ours.state_dict(), whole.state_dict())
        for parameter, reference in zip(ours.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(hvd.allreduce(parameter.grad, op=hvd.Sum), reference.grad)
