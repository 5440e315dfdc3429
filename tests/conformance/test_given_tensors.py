"""Calls that fill the program's own tensors, made as torch.distributed makes them."""

import contextlib
import re
import threading
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankgroup as rg
from rankgroup._api.dispatch import CallBuilder
from rankgroup._collectives import point_to_point
from rankgroup._collectives.reduce import Reduce

from ..internals import sync
from ..oracle import BULK, assert_same, assert_usable, sample, tiny_limits
from ..torch_backend.calls import all_gather_single, reduce_scatter_single

# Under torchrun, `as_process_group` would return Gloo's own group.
pytestmark = [
    pytest.mark.ranks(4, launchers=["mpirun", "horovodrun-mpi"], restart=True),
    pytest.mark.also_under("mpirun"),
    pytest.mark.transport,
    pytest.mark.routine_under("python", "torchrun", "mpirun"),
]

RANKS = [0, 1, 2, 3]
sizes = pytest.mark.parametrize("length", [3, BULK // 4])


def part(sender, receiver, length):
    return sample(4 * sender + receiver, (length, 2))


def strided_like(tensor):
    return torch.zeros(2 * tensor.shape[1], tensor.shape[0])[::2].T


@sizes
def test_inputs_and_outputs_with_any_strides(length):
    group, me = rg.as_process_group(), rg.rank()
    inputs = [strided_like(each := part(me, rank, length)).copy_(each) for rank in RANKS]
    from_each = [part(rank, me, length) for rank in RANKS]
    with tiny_limits(chunk=40_004):
        dist.all_to_all(outputs := [*map(strided_like, inputs)], inputs, group=group)
        assert_same([each.contiguous() for each in outputs], from_each)
        dist.all_gather(outputs, inputs[1], group=group)
        assert_same([each.contiguous() for each in outputs], [part(rank, 1, length) for rank in RANKS])
        dist.reduce_scatter(outputs[0], inputs, dist.ReduceOp.MAX, group=group)
        assert_same(outputs[0].contiguous(), torch.stack(from_each).amax(0))
        sending = dist.isend(inputs[2], (me + 1) % 4, group=group)
        dist.recv(outputs[1], (me - 1) % 4, group=group)
        sending.wait()
        assert_same(outputs[1].contiguous(), part((me - 1) % 4, 2, length))


@sizes
def test_an_output_that_is_also_an_input(length):
    group, me = rg.as_process_group(), rg.rank()

    def mine():
        return torch.stack([part(me, rank, length) for rank in RANKS])

    from_each = torch.stack([part(rank, me, length) for rank in RANKS])
    with tiny_limits(chunk=40_000):
        dist.all_to_all_single(x := mine(), x, group=group)
        assert_same(x, from_each)
        all_gather_single(x := mine(), x[0], group=group)
        assert_same(x, torch.stack([part(rank, 0, length) for rank in RANKS]))
        reduce_scatter_single((x := mine())[0], x, dist.ReduceOp.MAX, group=group)
        assert_same(x[0], from_each.amax(0))
        dist.scatter((x := mine())[3], [*x] if me == 1 else None, src=1, group=group)
        assert_same(x[3], part(1, me, length))
        dist.gather((x := mine())[0], [*x] if me == 2 else None, dst=2, group=group)
        assert_same(x, torch.stack([part(rank, 0, length) for rank in RANKS]) if me == 2 else mine())


@sizes
def test_an_output_that_does_not_fit_fails_on_its_rank_only(length):
    group, me = rg.as_process_group(), rg.rank()
    output = torch.zeros(length + (me == 2), 2)
    parts = [part(0, rank, length) for rank in RANKS] if me == 0 else None
    if me == 2:
        with pytest.raises(RuntimeError, match=rf"the output is float32\[{length + 1}, 2\], but the result is"):
            dist.scatter(output, parts, src=0, group=group)
        assert not output.any()
    else:
        dist.scatter(output, parts, src=0, group=group)
        assert_same(output, part(0, me, length))
    assert_usable()


def test_a_recv_needs_no_second_copy():
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    group, me = rg.as_process_group(), rg.rank()
    x = torch.full((32 << 20,), float(me)) if me < 2 else None
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = peak()
    if me < 2:
        dist.recv(x, 1, group=group) if me == 0 else dist.send(x, 0, group=group)
        assert peak() - before < x.nbytes / 2
        assert x.min() == x.max() == 1


def test_inside_a_function_transform():
    group = rg.as_process_group()

    def loss(x):
        all_gather_single(whole := torch.zeros(8), x.detach(), group=group)
        reduce_scatter_single(share := torch.zeros(2), whole, group=group)
        dist.all_to_all_single(swapped := torch.zeros(8), whole, group=group)
        return (x * share).sum() + (x * swapped[:2]).sum()

    assert_same(torch.func.grad(loss)(torch.full((2,), rg.rank() + 1.0)), torch.full((2,), 5.0 * (rg.rank() + 1)))


@sizes
def test_a_reduction_into_other_tensors_that_overlap_its_inputs(length):
    def mine(rank):
        return torch.stack([part(rank, 0, length), part(rank, 1, length)])

    x = mine(rg.rank())
    with tiny_limits(chunk=40_000):
        reduce_into([x[0], x[1]], [x[1], x[0]], "max")
    assert_same(x, torch.stack([*map(mine, RANKS)]).amax(0).flip(0))


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "set_timeout"), reason="this torch cannot change a timeout")
def test_a_sender_that_goes_on_after_the_recv_gave_up_does_not_write_to_its_tensor():
    group, x = rg.as_process_group(), torch.full((BULK,), float(rg.rank()))
    if rg.rank() in (1, 2):
        dist.send(x[:1], 2, group=group) if rg.rank() == 1 else dist.recv(x[:1], 1, group=group)
    if rg.rank() == 1:
        with held_after_its_header():
            sending = dist.isend(x, 2, group=group)
            sync()
        with contextlib.suppress(RuntimeError):
            sending.wait()
    else:
        if rg.rank() == 2:
            group.set_timeout(timedelta(seconds=0.5))
            with pytest.raises(RuntimeError, match="timed out"):
                dist.recv(x, 1, group=group)
            x.fill_(7)
        sync()
    rg.barrier()
    assert rg.rank() != 2 or x.eq(7).all()


@contextlib.contextmanager
def held_after_its_header():
    send, released = point_to_point._send, threading.Event()

    def held(*arguments):
        released.wait()
        send(*arguments)

    with mock.patch.object(point_to_point, "_send", held):
        yield
    released.set()


def reduce_into(inputs, outputs, op):
    """No API has such a call."""
    CallBuilder("all_reduce", None, None, async_op=False).run(Reduce(inputs, outputs, op))
