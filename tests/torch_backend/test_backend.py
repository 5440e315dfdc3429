"""`dist.init_process_group("rankgroup")`, with Gloo as the oracle."""

import contextlib
import time
import warnings
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

import rankgroup as rg

from ..internals import current, harness, sync
from ..oracle import assert_same, assert_usable, rankgroup_trace
from ..resources import segments
from . import calls, stack
from .worlds import default_group, line_below, without_a_world

pytestmark = [without_a_world, pytest.mark.filterwarnings("ignore:DTensor random operators")]


def test_it_starts_and_stops_the_library(tmp_path):
    for turn in range(2):
        store = dist.FileStore(str(tmp_path / f"store{turn}"), 4)
        dist.init_process_group("rankgroup", store=store, rank=3 - harness.number, world_size=4)
        assert (dist.get_backend(), rg.backend(), rg.rank()) == ("rankgroup", "torch", 3 - harness.number)
        rg.init()
        rg.init("torch", timeout=50, checks="strict")
        with pytest.raises(rg.AlreadyInitializedError, match="init_process_group has started it"):
            rg.init(checks=False)
        rg.shutdown()  # it is not the program's
        assert_usable()
        assert rg.all_reduce(1, group=dist.new_group()) == 4
        dist.barrier(dist.new_group(list(np.arange(4))))
        dist.barrier()
        dist.destroy_process_group()
        assert (rg.is_initialized(), segments()) == (False, [])


@pytest.mark.parametrize("hung", [0, 3])
def test_destroying_waits_for_no_peer_and_the_others_can_start_a_world_of_their_own(hung, tmp_path):
    me, healthy = harness.number, [rank for rank in range(4) if rank != hung]
    dist.init_process_group("rankgroup", f"file://{tmp_path}/all", rank=me, world_size=4)
    dist.barrier(dist.new_group())
    if me != hung:
        dist.destroy_process_group()
        assert segments() == []
        dist.init_process_group("rankgroup", f"file://{tmp_path}/healthy", rank=healthy.index(me), world_size=3)
        dist.all_reduce(total := torch.ones(1))
        assert total == 3
    sync()
    dist.destroy_process_group()


def test_a_pending_collective_has_its_result_once_its_group_is_destroyed(tmp_path):
    dist.init_process_group("rankgroup", f"file://{tmp_path}/store", rank=harness.number, world_size=4)
    for group in (dist.new_group(), None):
        time.sleep(1.2 if harness.number == 3 else 0)
        dist.all_reduce(total := torch.ones(1), group=group, async_op=True)
        dist.destroy_process_group(group)
        assert total == 4


def test_what_is_pending_when_a_group_is_destroyed_still_arrives_and_its_store_stays(tmp_path):
    me = harness.number
    dist.init_process_group("rankgroup", f"file://{tmp_path}/store", rank=me, world_size=4)
    others, x = dist.new_group([1, 2, 3]), torch.tensor([me + 5.0])
    if me == 0:
        dist.isend(x, 1)
        dist.destroy_process_group()
    sync()
    if me == 1:
        dist.recv(x, 0)
    if me:
        dist.all_reduce(x, group=others)
        assert x == 5 + 7 + 8
        dist.destroy_process_group()


@pytest.mark.ranks(4, launchers=["mpirun"], restart=True)
def test_after_init_it_uses_the_running_job(tmp_path):
    dist.init_process_group("rankgroup", f"file://{tmp_path}/store", rank=rg.rank(), world_size=4)
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    assert (total.item(), rg.backend(), rg.all_reduce(1)) == (4, "mpi", 4)


def test_one_group_can_have_it_beside_gloo(tmp_path):
    with default_group(tmp_path, "gloo") as me:
        group = dist.new_group([1, 3], backend="rankgroup")
        if me % 2:
            with pytest.raises(rg.MismatchError):
                dist.all_reduce(torch.ones(me), group=group)


def test_the_less_common_calls(tmp_path):
    for backend in ("gloo", "rankgroup"):
        with default_group(tmp_path, backend):
            assert_same(calls.less_common_calls(), calls.expected_of_less_common_calls())
            calls.check_any_source()
            calls.check_the_store()


def test_gathering_and_scattering_into_given_memory(tmp_path):
    with default_group(tmp_path):
        calls.check_flat_collectives()


def test_timeouts(tmp_path):
    with default_group(tmp_path) as me:
        calls.check_a_groups_own_timeout()
        group = dist.new_group([1, 2], timeout=timedelta(seconds=0.2))
        dist.group.WORLD.monitored_barrier(timedelta(seconds=30))
        if me == 1:
            with pytest.raises(RuntimeError, match=r"recv from any source timed out after 0\.2 s") as caught:
                dist.recv(torch.ones(1), group=group)
            assert caught.value.missing == (2,)
        sync()
        if me == 0:
            with pytest.raises(rg.PeerTimeoutError, match="ranks 1, 2, 3 are outside rankgroup"):
                dist.group.WORLD.monitored_barrier(timedelta(seconds=0.2), wait_all_ranks=True)


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "split_group"), reason="this torch cannot split a Gloo group")
def test_splitting_and_coalescing_on_a_device(tmp_path):
    with default_group(tmp_path) as me:
        options = dist.ProcessGroupGloo._Options()  # or torch changes the parent's
        options._devices = dist.group.WORLD._get_backend(torch.device("cpu")).options._devices
        half, x = dist.group.WORLD.split_group([me | 1, me & 2], opts=options), torch.tensor([me + 1.0])
        half.allreduce([x]).wait()
        half.broadcast([first := torch.tensor([half.rank()])]).wait()
        assert (first.item(), x.item()) == (0, 7 if me & 2 else 3)
        with _coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            dist.irecv(y := torch.zeros(1), me ^ 2)
            dist.isend(x, me ^ 2)
        manager.wait()
        assert y == 10 - x


ROUTINE = ["ddp_with_join", "ddp_with_sparse_gradients", "fsdp2", "tensor_parallelism", "pipelining"]
RARER = ["hsdp", "ddp_with_power_sgd", "logging_thread", "zero", "checkpoint", "compiled_collectives"]


def assert_as_on_gloo(program, tmp_path):
    """Carried sums may be rounded differently. Observed ones are Gloo's."""
    results = {}
    for backend in ("gloo", "rankgroup", "observed"):
        (folder := tmp_path / backend).mkdir(exist_ok=True)
        with default_group(folder, backend, seconds=120):
            results[backend] = program(folder)
            assert backend == "gloo" or current.job().communicators.recorder.recent()
    torch.testing.assert_close(results["rankgroup"], results["gloo"])
    torch.testing.assert_close(results["observed"], results["gloo"], rtol=0, atol=0)


def skip_if_gloo_cannot(name):
    if name in ("fsdp2", "hsdp", "checkpoint", "pipelining") and torch.__version__ < "2.7":
        pytest.skip("this torch cannot run it on Gloo")


@pytest.mark.parametrize("name", [*ROUTINE, *(pytest.param(each, marks=pytest.mark.soak) for each in RARER)])
def test_torchs_tools_give_what_they_give_on_gloo(name, tmp_path):
    skip_if_gloo_cannot(name)
    assert_as_on_gloo(getattr(stack, name), tmp_path)


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "tensor_parallelism", "pipelining"])
def test_compiled_too(name, tmp_path):
    skip_if_gloo_cannot(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Dynamo's, of what it cannot trace in torch's own code
        assert_as_on_gloo(lambda folder: getattr(stack, name)(folder, stack.compiled), tmp_path)


def test_uneven_inputs_are_explained_at_the_users_lines(tmp_path):
    with default_group(tmp_path) as me:
        model = torch.nn.parallel.DistributedDataParallel(stack.network())
        with pytest.raises(RuntimeError) as caught:  # noqa: PT012
            if me == 0:
                line = line_below()
                dist.barrier()
            else:
                line = line_below()
                model(stack.batch(0)).sum().backward()
        first, other, *_ = sync(line)
        assert f"rank 0: barrier(group=[0, 1, 2, 3]), at {first}" in str(caught.value)
        assert f"ranks 1, 2, 3: all_reduce_(value=float32[280], op=sum, group=[0, 1, 2, 3]), at {other}" in str(
            caught.value
        )


def test_full_tensor_on_one_rank_is_explained_at_the_users_lines(tmp_path):
    with default_group(tmp_path) as me:
        model = stack.sharded(stack.mesh(dp=4))
        with pytest.raises(RuntimeError) as caught:  # noqa: PT012
            if me == 0:
                line = line_below()
                model[0].weight.full_tensor().sum()
            else:
                line = line_below()
                model(stack.batch(0))
        first, other, *_ = sync(line)
        assert f"rank 0: all_gather(value=4 x float32[32], group=[0, 1, 2, 3]), at {first}" in str(caught.value)
        assert f", at {other}" in str(caught.value)


def skip_one_of_two():
    results = []
    if rg.rank() != 1:
        results.append(rg.all_reduce(torch.tensor(1.0), "mean", group=[0, 1]))
    results.append(rg.all_reduce(torch.tensor(100.0), "mean", group=[0, 1], timeout=0.3))
    return results


@pytest.mark.ranks(4, launchers=["torchrun", "mpirun"], init={"checks": " Strict "})
def test_strict_checks_catch_a_skipped_call():
    if rg.rank() < 2:
        with pytest.raises(
            rg.MismatchError, match=r"different lines, .*\n  rank 0: .*, at test_backend.py:\d+\n  rank 1"
        ):
            skip_one_of_two()
    assert_usable()
    assert (rg.all_gather(1) if rg.rank() else rg.all_gather(2)) == [2, 1, 1, 1]
    if rg.backend() == "mpi":
        rg.as_process_group()
        stack.ddp_with_join(None)  # it matches calls from different lines on purpose


def test_the_trace_points_to_the_skipped_call(tmp_path):
    rg.init()  # a job of its own, whose recorder holds no earlier test's mismatch
    with pytest.raises(rg.PeerTimeoutError) if rg.rank() == 0 else contextlib.nullcontext():
        assert rg.rank() > 1 or skip_one_of_two() == [50.5]
    rg.dump_trace(tmp_path)
    sync()
    first, later = rankgroup_trace(tmp_path).split("It came to light at")
    line = skip_one_of_two.__code__.co_firstlineno
    assert "First divergence: call #1 on [0, 1]" in first
    assert all(f"at test_backend.py:{line + offset}: completed" in first for offset in (3, 4))
    assert later.startswith(": call #2 on [0, 1]")
