"""`DistributedOptimizer`, where Horovod is wrong or silent. `cases` has the rest."""

import contextlib
import math
import time

import pytest
import torch
from torch import nn

import rankgroup as rg
import rankgroup.integrations.horovod as hvd

from ..internals import sync
from . import initialized
from .cases import assert_same, sgd, train

pytestmark = pytest.mark.ranks(4, launchers=["torchrun"])

MEAN = 1.5  # of the ranks


def weight_and_optimizer(**options):
    weight = nn.Parameter(torch.zeros(1))
    return weight, hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), [("weight", weight)], **options)


def backward(*parameters):
    (sum(parameters) * hvd.rank()).sum().backward()


def test_gradients_are_reduced_while_backward_runs():
    with initialized():
        weight, optimizer = weight_and_optimizer()
        first = torch.ones(1, requires_grad=True)
        seen = []

        @first.register_hook
        def look_before_backward_ends(_):
            hvd.barrier()  # which is submitted after the weight's gradient, and so ends after it
            seen.append(weight.grad.item())

        ((first.exp().log() + weight) * hvd.rank()).sum().backward()
        assert seen == [MEAN]
        optimizer.step()


@pytest.mark.parametrize("groups", [2, "listed"])
def test_groups_in_which_some_gradients_are_missing(groups):
    with initialized():
        assert_same(train(hvd, sgd, groups=groups), train(hvd, sgd))


def test_a_closures_gradients_are_reduced():
    with initialized():
        weight, optimizer = weight_and_optimizer()
        for _ in range(2):
            optimizer.step(lambda: (optimizer.zero_grad(), backward(weight)))
        assert weight.item() == -2 * MEAN


def test_it_keeps_the_state_the_hooks_and_an_earlier_scheduler():
    with initialized():
        weight, steps = nn.Parameter(torch.zeros(1)), []
        inner = torch.optim.SGD([weight], lr=1, momentum=1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
        weight.grad = torch.ones(1)
        inner.step()
        inner.register_step_pre_hook(lambda *_: steps.append(1))
        optimizer = hvd.DistributedOptimizer(inner)
        hvd.broadcast_optimizer_state(optimizer, 0)
        scheduler.step()
        optimizer.zero_grad()
        backward(weight)
        optimizer.step()
        assert (weight.item(), steps) == (-1 - 0.5 * (1 + MEAN), [1])


def test_parameters_that_are_unfrozen_or_added_later_are_reduced():
    with initialized():
        frozen, added = nn.Parameter(torch.zeros(1), requires_grad=False), nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([frozen], lr=1))
        frozen.requires_grad_()
        optimizer.add_param_group({"params": [added]})
        for _ in range(2):
            optimizer.zero_grad()
            backward(frozen, added)
            optimizer.step()
        assert frozen.item() == added.item() == -2 * MEAN


def test_a_dropped_optimizer_leaves_the_model_alone():
    with initialized():
        weight = weight_and_optimizer()[0]
        backward(weight)
        backward(weight)
        assert weight.grad.item() == 2 * hvd.rank()


def late_on_odd_ranks():
    time.sleep(0.02 * (hvd.rank() % 2))


@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.fp16])
def test_clipping_after_backward_sees_the_average(compression):
    with initialized():
        weight, unused = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight, unused], lr=1), compression=compression)
        for _ in range(3):
            optimizer.zero_grad()
            late_on_odd_ranks()
            backward(weight)
            assert nn.utils.clip_grad_norm_([weight], 1.0) == MEAN
            optimizer.step()
        assert (weight.item(), unused.item()) == (pytest.approx(-3), 0)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("style", ["plain", "fused", "unscale", "unscale, synchronize", "Horovod's"])
def test_a_grad_scalers_loop(style, op):
    """Only rank 1 uses one parameter, and in the second step only its gradient overflows."""
    with initialized():
        weight, rare = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        inner = torch.optim.SGD([weight, rare], lr=1, fused=style == "fused")
        optimizer, scaler = hvd.DistributedOptimizer(inner, op=op), torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(3):
            optimizer.zero_grad()
            loss = weight * hvd.rank() + (rare * (math.inf if step == 1 else 4) if hvd.rank() == 1 else 0)
            scaler.scale(loss.sum()).backward()
            late_on_odd_ranks()
            if style == "Horovod's":
                optimizer.synchronize()
            if style not in ("plain", "fused"):
                scaler.unscale_(optimizer)
            if style == "unscale, synchronize":
                optimizer.synchronize()
            with optimizer.skip_synchronize() if style == "Horovod's" else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()
        factor = -2 * (4 if op == hvd.Sum else 1)
        assert (weight.item(), rare.item(), scaler.get_scale()) == (factor * MEAN, factor, 512)


@pytest.mark.parametrize("between", ["Horovod's call", "another process set's", "our own call"])
def test_backward_does_not_wait_for_a_gradient_that_a_peer_submits_only_in_step(between):
    with initialized():
        weight, optimizer = weight_and_optimizer()
        pair = hvd.add_process_set([0, 1])
        if hvd.rank():
            backward(weight)
        if between == "our own call":
            rg.barrier()
        elif between == "Horovod's call" or pair.included():
            hvd.barrier(hvd.global_process_set if between == "Horovod's call" else pair)
        optimizer.step()
        assert weight.item() == -MEAN


def test_ranks_may_make_their_backward_passes_in_different_orders():
    with initialized():
        weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1))
        for weight in weights[:: 1 if hvd.rank() % 2 else -1]:
            backward(weight)
        optimizer.step()
        assert [weight.item() for weight in weights] == [-MEAN, -MEAN]


CLIPS = {
    "in place": lambda parameter: parameter.grad.clamp_(max=0.1),
    "through data": lambda parameter: parameter.grad.data.clamp_(max=0.1),
    "by assignment": lambda parameter: setattr(parameter, "grad", parameter.grad.clamp(max=0.1)),
}


@pytest.mark.parametrize("how", CLIPS)
@pytest.mark.parametrize("rank_0_makes_a_backward", [True, False])
def test_clipping_without_a_gradient_that_only_other_ranks_have_is_refused(rank_0_makes_a_backward, how):
    with initialized():
        weight, rare = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight, rare], lr=1))
        if hvd.rank() or rank_0_makes_a_backward:
            backward(weight, rare) if hvd.rank() else backward(weight)
            CLIPS[how](weight)
            with pytest.raises(RuntimeError, match=r"Call optimizer\.synchronize\(\) before clipping"):
                optimizer.step()
        else:
            optimizer.step()


def test_gradients_of_an_unfinished_accumulation_may_be_changed():
    with initialized():
        weight, optimizer = weight_and_optimizer(backward_passes_per_step=4)
        for _ in range(2):
            backward(weight)
        weight.grad /= 2
        optimizer.step()
        assert weight.item() == -MEAN


@pytest.mark.parametrize("rank_0_makes_a_backward", [True, False])
def test_backward_stops_waiting_for_a_peer_that_waits_where_we_cannot_see_it(rank_0_makes_a_backward):
    with initialized():
        weight, other = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight, other], lr=1))
        optimizer._reducer._seconds_to_wait = 600 if rank_0_makes_a_backward else 0.1
        for _ in range(2):
            optimizer.zero_grad()
            if hvd.rank():
                backward(weight, other)
            elif rank_0_makes_a_backward:
                backward(other)
            sync()
            optimizer.step()
            assert hvd.rank() == 0 or optimizer._reducer._seconds_to_wait == 0
        assert weight.item() == -2 * MEAN


class Wrapping(torch.optim.Optimizer):
    param_groups = property(lambda self: self.inner.param_groups)

    def __init__(self, inner):
        self.inner = inner

    def step(self):
        self.inner.step()


def test_an_optimizer_that_wraps_another():
    with initialized():
        weight = nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(Wrapping(torch.optim.SGD([weight], lr=1)))
        backward(weight)
        optimizer.step()
        assert weight.item() == -MEAN


def test_a_second_reduction_is_warned_of():
    with initialized():
        weight, optimizer = weight_and_optimizer()
        backward(weight)
        optimizer.synchronize()
        with pytest.warns(UserWarning, match="skip_synchronize"):
            optimizer.step()
        assert weight.item() == -MEAN


def test_uneven_batches_with_join():
    with initialized():
        weight, optimizer = weight_and_optimizer(compression=hvd.Compression.fp16)
        for _ in range(1 + hvd.rank()):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
        last = hvd.join()
        hvd.broadcast_parameters([weight], last)
        assert (last, weight.item()) == (3, -(4 + 3 + 2 + 1) / 4)


def test_a_sparse_gradient_may_be_missing_on_some_ranks():
    with initialized():
        model = nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=4), groups=1)
        for step in range(2):
            optimizer.zero_grad()
            if step == 0 or hvd.rank() == 1:
                model(torch.tensor([hvd.rank()])).sum().backward()
            optimizer.step()
        assert model.weight.flatten().tolist() == [-1, -2, -1, -1]


def test_tied_weights_and_a_compiled_model():
    with initialized():
        torch.manual_seed(hvd.rank())
        model = nn.Sequential(nn.Linear(2, 2), hvd.SyncBatchNorm(2), nn.Linear(2, 2))
        model[2].weight = model[0].weight
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters())
        torch.compile(model, backend="eager")(torch.randn(3, 2)).square().sum().backward()
        optimizer.step()
        states = rg.all_gather(model.state_dict())
        torch.testing.assert_close(states[0], states[-1], rtol=0, atol=0)


def test_after_a_mismatch_the_optimizer_is_usable():
    with initialized():
        weight = nn.Parameter(torch.zeros(1 + (hvd.rank() == 0)))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), [("weight", weight)])
        weight.sum().backward()
        with pytest.raises(rg.MismatchError, match='allreduce "weight"'):
            optimizer.step()
        optimizer.zero_grad()
        assert weight.grad is None
        sync()
