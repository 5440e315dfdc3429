"""Which GPU a rank uses, and when NCCL can serve it, with torch's answers made up."""

import os
from types import SimpleNamespace

import pytest
import torch

from rankgroup._communicator import streams
from rankgroup._transport import devices
from rankgroup.torch import nccl, private


@pytest.mark.parametrize(
    ("current", "has_used_first", "expected"),
    [(None, False, 3), (0, False, 3), (0, True, 0), (1, True, 1), (3, False, 3)],
    ids=["not started", "a new thread", "chose 0", "chose 1", "chose its own"],
)
def test_local_rank_three_keeps_the_gpu_that_it_chose(monkeypatch, current, has_used_first, expected):
    module = None if current is None else SimpleNamespace(current_device=lambda: current)
    monkeypatch.setattr(devices, "by_local_rank", lambda local_rank: torch.device("cuda", local_rank))
    monkeypatch.setattr(devices, "running_module", lambda: module)
    monkeypatch.setattr(streams, "has_used_device", lambda device: has_used_first)
    assert streams.current_device(3) == torch.device("cuda", expected)


@pytest.mark.parametrize(
    ("variable", "values", "version", "may_share"),
    [
        ("NCCL_HOSTID", "aa", (2, 28), False),
        ("NCCL_HOSTID", "ab", (2, 28), True),
        ("NCCL_MULTI_RANK_GPU_ENABLE", "11", (2, 28), False),
        ("NCCL_MULTI_RANK_GPU_ENABLE", "11", (2, 30), True),
    ],
)
def test_two_ranks_share_a_gpu_where_nccl_lets_them(monkeypatch, variable, values, version, may_share):
    monkeypatch.setattr(private, "has_nccl", lambda: True)
    monkeypatch.setattr(private, "nccl_version", lambda: version)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid="the same"))
    identities = set()
    for pid, value in enumerate(values):
        monkeypatch.setenv(variable, value)
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda pid=pid: pid)
            identities.add(nccl.identity_of(torch.device("cuda", 0)))
    assert len(identities) == 1 + may_share
