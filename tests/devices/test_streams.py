"""A call is ordered after its input and before its result's use, whether the data is staged or not."""

import threading

import pytest
import torch
import torch.distributed as dist

import rankgroup as rg
from rankgroup._tools import doctor_probe
from rankgroup._transport import devices

from ..internals import communicator_of
from ..oracle import BULK, OPS, assert_same, my_groups, reduced, sample, tiny_limits
from . import fake
from .probes import IS_FAKE, keep_stream_busy, module

pytestmark = [pytest.mark.ranks(1, 4), pytest.mark.only_on("fake", "cuda"), pytest.mark.staged]

CALLS = {
    "all_reduce": lambda x: rg.all_reduce(x, "max", async_op=True),
    "all_reduce_": lambda x: rg.all_reduce_(x, "max", async_op=True),
    "broadcast": lambda x: rg.broadcast(None if rg.rank() else x, async_op=True),
    "send_recv": lambda x: rg.send_recv(x, rg.rank(), rg.rank(), async_op=True),
    "redistribute": lambda x: rg.redistribute(
        x, rg.Layout([0], rg.Replicate()), rg.Layout(None, rg.Replicate()), async_op=True
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_async_call_follows_its_input_and_precedes_its_use(name):
    with module().stream(module().Stream()):
        keep_stream_busy()
        work = CALLS[name](torch.ones(BULK, device=rg.device()) * 2)  # and the input is dropped at once
        reused = torch.zeros(BULK, device=rg.device())
    with module().stream(module().Stream()):
        assert work.wait().sum().item() == 2 * BULK
    del reused


def test_a_sync_call_sees_what_an_async_one_wrote_without_a_wait():
    x = torch.ones(BULK)
    keep_stream_busy()
    work = rg.all_reduce_(x, async_op=True)
    rg.barrier()
    assert rg.all_reduce_(x)[-1].item() == rg.world_size() ** 2
    work.wait()


def test_an_async_call_leaves_the_callers_stream_free_and_its_tensors_protected():
    x, caller = torch.ones(3), module().current_stream()
    work = rg.all_reduce(x, async_op=True)
    rg.barrier()
    own = communicator_of(range(rg.world_size())).queues[None]._streams[x.device]
    assert own != caller
    if IS_FAKE and rg.backend() == "torch":  # staging makes the host wait, which orders everything
        with pytest.raises(fake.RaceError):  # the fake accelerator sees that nothing has ordered the two streams
            x.zero_()
    result = work.wait()
    assert_same(result, x * rg.world_size())
    if IS_FAKE:
        assert {(fake.address(x), own.stream_id), (fake.address(result), caller.stream_id)} <= fake.protected


@pytest.mark.ranks(4, launchers=["mpirun", "horovodrun"])  # on torch it is torch's own
def test_a_process_groups_work_orders_the_stream_that_waits():
    group, size = rg.as_process_group(), rg.world_size()
    with module().stream(module().Stream()):
        keep_stream_busy()
        x, gathered = torch.ones(3, device=rg.device()) * 2, list(torch.zeros(size, 3, device=rg.device()))
        work = dist.all_gather(gathered, x, group=group, async_op=True)
    work.wait()
    assert sum(gathered).tolist() == [2 * size] * 3


def test_a_result_that_is_joined_in_blocks_is_ordered_and_protected():
    with tiny_limits(chunk=600):
        result = rg.all_gather(torch.ones(40, 9), dim=1, async_op=True).wait()
    assert_same(result, torch.ones(40, 9 * rg.world_size()))
    assert not IS_FAKE or (fake.address(result), module().current_stream().stream_id) in fake.protected


@pytest.mark.only_on("fake")  # only it can be made to do this, or can see it
def test_a_call_without_device_tensors_stays_out_of_a_graphs_capture(monkeypatch):
    monkeypatch.setattr(module(), "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(module().current_stream(), "record_event", None)
    assert rg.all_reduce(1, async_op=True).wait() == rg.world_size()


@pytest.mark.only_on("fake")  # only it can be made to do this, or can see it
def test_a_program_that_never_uses_the_device_keeps_its_backward_on_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "_have_held_tensors", set())
    monkeypatch.setattr(module(), "memory_reserved", lambda device: 0)
    x, threads = torch.ones(1, device="cpu", requires_grad=True), []
    y = rg.broadcast(None if rg.rank() else x, async_op=True).wait()
    y.grad_fn.next_functions[0][0].register_prehook(lambda _: threads.append(threading.get_ident()))
    y.backward()
    assert threads == [threading.get_ident()]


@pytest.mark.parametrize("count", [5, BULK])
def test_device_and_cpu_leaves_together(count):
    def value(rank):
        return [sample(rank, (count,)), sample(rank, (count,), torch.bfloat16), sample(rank, (3,)).cpu()]

    for ranks in my_groups():
        mine, inputs = value(rg.rank()), [value(rank) for rank in ranks]
        assert mine[0].device == rg.device()
        for op in OPS:
            expected = [reduced(column, op) for column in zip(*inputs, strict=True)]
            assert_same(rg.all_reduce(mine, op, group=ranks), expected)
        assert_same(rg.all_gather(mine, group=ranks), inputs)
        assert_same(rg.broadcast(mine, group=ranks), inputs[0])
        assert_same(rg.broadcast_(mine, ranks[-1], group=ranks), inputs[-1])
    after, before = (rg.rank() + 1) % rg.world_size(), (rg.rank() - 1) % rg.world_size()
    assert_same(rg.send_recv(value(rg.rank()), after, before), value(before))


@pytest.mark.ranks(4, launchers=["torchrun"])
def test_the_doctors_checks_pass_and_can_fail(monkeypatch):
    monkeypatch.setattr(doctor_probe, "_ROWS", (25,))
    monkeypatch.setattr(doctor_probe, "_DTYPES", (torch.bfloat16, torch.int8))
    with torch._C.DisableTorchFunction():
        failures = {name: doctor_probe.failure_of(check, rg.device()) for name, check in doctor_probe.CHECKS.items()}
        wrong = doctor_probe.failure_of(lambda x: x + (rg.rank() == 2 and x.is_cpu), rg.device())
    assert failures == dict.fromkeys(doctor_probe.CHECKS)
    assert wrong == "on rank 2, the result for torch.bfloat16[25, 8] differs from the CPU's"
