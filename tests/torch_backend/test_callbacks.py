"""Calls that are made from a future's callback keep the order that they have on NCCL, however the ranks are timed."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankgroup as rg

from ..internals import sync
from .worlds import default_group, without_a_world

pytestmark = without_a_world


def summed(number, group=None):
    """All have the same size, so that only the values can show a wrong order."""
    return dist.all_reduce(torch.tensor([float(number)] * 2), group=group, async_op=True).get_future()


def value_of(future):
    return future.wait()[0][0].item()


@pytest.mark.parametrize("attaches", ["at once", "after all calls", "through collect_all"])
def test_on_a_rank_whose_futures_are_complete_and_on_others(attaches, tmp_path):
    def start(number):
        future = summed(number)
        if me == 0:  # it comes last, and attaches its callbacks to futures that are complete
            future.wait()
        return future

    def chain(future):
        source = torch.futures.collect_all([future]) if attaches == "through collect_all" else future
        once = source.then(lambda _: value_of(summed(value_of(future) + 1)))
        return once.then(
            lambda done: value_of(summed(done.value() + 2).then(lambda each: summed(value_of(each)).wait()))
        )

    with default_group(tmp_path) as me:
        if me == 0:
            sync()
        started = map(start, (1, 100, 10_000))
        futures = [*map(chain, started if attaches == "at once" else [*started])]
        last = dist.all_reduce(x := torch.full((2,), 7.0), async_op=True)
        if me:
            sync()  # none of those has blocked
        last.wait()
        assert [each.wait() for each in futures] == [16 * (4 * (4 * n + 1) + 2) for n in (1, 100, 10_000)]
        assert x.tolist() == [28, 28]


def test_calls_on_another_group_are_not_mixed_up_with_its_own(tmp_path):
    with default_group(tmp_path) as me:
        other, first = dist.new_group(), summed(1)
        first.wait()
        assert first.then(lambda _: value_of(summed(2, other))).wait() == 8
        with pytest.raises(RuntimeError, match="disagree on made from"):
            first.then(lambda _: summed(3, other).wait()).wait() if me else summed(4, other).wait()


def test_callbacks_may_go_to_another_group_and_back(tmp_path):
    with default_group(tmp_path) as me:
        other, first = dist.new_group(), summed(1)
        if me % 2:
            first.wait()
        assert first.then(lambda _: summed(2, other).then(lambda _: value_of(summed(3))).wait()).wait() == 12


@pytest.mark.ranks(4, launchers=["mpirun"], restart=True)
def test_rankgroups_own_calls_keep_their_place_on_as_process_group():
    group, first, second = rg.as_process_group(), torch.ones(2), torch.full((2,), 100.0)
    if rg.rank() == 0:
        sync()
    future = summed(7, group)
    if rg.rank() == 0:
        future.wait()
    work = dist.all_reduce(first, group=group, async_op=True)
    if rg.rank():
        sync()
    rg.all_reduce_(second)
    assert (work.wait() and first.tolist(), second.tolist()) == ([4, 4], [400, 400])


def test_an_error_reaches_the_callbacks_and_ddp(tmp_path):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    with default_group(tmp_path) as me:
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        model.register_comm_hook(None, fp16_compress_hook)
        loss = model(torch.ones(1, 2)).sum()
        with pytest.raises(RuntimeError, match="the members disagree on the collective"):
            loss.backward() if me else dist.barrier()


def test_power_sgd_with_equal_buckets_and_a_slow_rank(tmp_path):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    with default_group(tmp_path) as me:
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*[torch.nn.Linear(32, 32, bias=False) for _ in range(6)])
        model = DistributedDataParallel(layers, bucket_cap_mb=1e-3)
        model.register_comm_hook(hooks.PowerSGDState(None, start_powerSGD_iter=2), hooks.powerSGD_hook)
        for parameter in layers.parameters() if me == 1 else ():
            parameter.register_hook(lambda _: time.sleep(0.01))
        for step in range(5):
            model.zero_grad()
            model(torch.randn(4, 32, generator=torch.Generator().manual_seed(4 * step + me))).square().mean().backward()
            first, *others = rg.all_gather(torch.cat([each.grad for each in layers.parameters()]))
            assert all(torch.equal(first, each) for each in others)
