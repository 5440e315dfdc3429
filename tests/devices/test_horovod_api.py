"""Horovod's API with device tensors."""

import pytest
import torch

import rankgroup as rg
import rankgroup.integrations.horovod as hvd

from ..horovod_api import initialized
from ..oracle import BULK
from .probes import keep_stream_busy

pytestmark = [pytest.mark.ranks(1, 4), pytest.mark.only_on("fake", "cuda")]


def test_operations_follow_their_input_and_precede_their_use():
    with initialized():
        size = hvd.size()
        for start, total in [
            (lambda x: hvd.allreduce_async(x, op=hvd.Sum, prescale_factor=2), 4 * BULK * size),
            (lambda x: hvd.broadcast_async_(x, 0), 2 * BULK),
            (hvd.allgather_async, 2 * BULK * size),
        ]:
            keep_stream_busy()
            result = hvd.synchronize(start(torch.ones(BULK, device=rg.device()) * 2))
            assert (result.device, result.sum().item()) == (rg.device(), total)


def test_the_optimizer_and_join():
    with initialized():
        weight = torch.nn.Parameter(torch.zeros(3, device=rg.device()))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=hvd.size()))
        for _ in range(1 + hvd.rank()):
            optimizer.zero_grad()
            keep_stream_busy()
            weight.sum().backward()
            optimizer.step()
        hvd.broadcast_parameters([weight], hvd.join())
        assert weight.tolist() == [-sum(range(hvd.size() + 1))] * 3
