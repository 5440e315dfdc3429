"""Data that cannot go through NCCL is copied through pinned host memory, and the user is told."""

import warnings

import pytest
import torch
import torch.distributed as dist

import rankgroup as rg
from rankgroup._transport import buffers
from rankgroup.torch import nccl

from ..oracle import BULK, assert_same
from . import fake, fake_nccl
from .probes import IS_FAKE, recorded_launches

pytestmark = [pytest.mark.only_on("fake", "cuda"), pytest.mark.staged]

REASONS = {"torch": "share a GPU", "mpi": "share a GPU", "horovod": "with torchrun or mpirun"}


@pytest.mark.ranks(4, init=None)
def test_the_first_large_tensor_warns_at_the_users_line(monkeypatch):
    monkeypatch.setattr(nccl, "identity_of", lambda gpu: "one for all")
    rg.init()
    with warnings.catch_warnings(), recorded_launches() as launches:
        warnings.simplefilter("error")
        rg.all_reduce(torch.ones(100))
        with pytest.warns(UserWarning, match=f"through host memory.*{REASONS[rg.backend()]}") as caught:
            assert_same(rg.broadcast(None if rg.rank() else torch.ones(BULK)), torch.ones(BULK))
        rg.all_reduce(torch.ones(BULK), group=[0, 1])
    assert [each.filename for each in caught] == [__file__]
    assert not launches


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
def test_the_first_large_message_warns_its_sender():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            rg.recv(rg.rank() - 1) if rg.rank() % 2 else rg.send(torch.ones(BULK), rg.rank() + 1)
    told = [each.filename for each in caught if "because messages do not use NCCL" in str(each.message)]
    assert told == ([] if rg.rank() % 2 else [__file__])


@pytest.mark.ranks(4, launchers=["horovodrun-mpi"], init=None)
def test_the_warning_as_an_error_leaves_the_group_usable():
    rg.init()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            rg.all_reduce(torch.ones(BULK))
    assert rg.all_reduce(1) == 4


@pytest.mark.ranks(4, launchers=["torchrun", "mpirun", "horovodrun"])
@pytest.mark.parametrize("count", [8, BULK])
def test_every_copy_uses_pinned_memory(count):
    x, half = torch.ones(count, 4), torch.ones(count, dtype=torch.float16)
    if not IS_FAKE:
        assert buffers.buffer_for([x], torch.device("cpu")).is_pinned()
    fake.copies_to_host.clear()
    fake.copies_from_host.clear()
    rg.send_recv([x, half], (rg.rank() + 1) % 4, (rg.rank() - 1) % 4)
    for call in (rg.all_reduce, rg.all_reduce_, rg.reduce_scatter, rg.all_gather, rg.broadcast):
        call([x, x + 1, half])
    for source, target in ((rg.Shard(0), rg.Shard(1)), (rg.Partial(), rg.Shard(1))):
        rg.redistribute(x, rg.Layout(None, source), rg.Layout(None, target))
    if IS_FAKE:
        assert {*fake.copies_to_host, *fake.copies_from_host} - fake_nccl.pinned == set()
        assert fake.copies_to_host


@pytest.mark.ranks(4, launchers=["horovodrun-mpi"], restart=True)
@pytest.mark.parametrize("length", [3, 1 << 19])
def test_a_recv_into_bytes_in_inference_mode(length):
    group, me = rg.as_process_group(), rg.rank()
    with torch.inference_mode():
        x = torch.full((length,), me, dtype=torch.uint8)
        dist.send(x, me + 1, group=group) if me % 2 == 0 else dist.recv(x, me - 1, group=group)
        assert x.cpu().eq(me - me % 2).all()
