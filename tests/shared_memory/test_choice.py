"""The members of a group or pair use shared memory all together, or not at all."""

import contextlib
import errno
import resource
import socket
from unittest import mock

import pytest
import torch

import rankgroup as rg
from rankgroup._transport import _native, shm_mailbox, shm_segment

from ..internals import communicator_of, harness, sync
from ..matrix import NATURAL
from ..oracle import BULK, assert_same, reduced, sample
from ..resources import segment_files, segments

pytestmark = [pytest.mark.ranks(4, launchers=["torchrun"]), pytest.mark.shared_memory]


def use(ranks):
    """Returns whether the group went through shared memory."""
    expected = reduced([sample(rank, (BULK,)) for rank in ranks], "sum")
    assert_same(rg.all_reduce(sample(rg.rank(), (BULK,)), group=ranks), expected)
    return communicator_of(ranks).connection.shared_memory is not None


def use_pair(peer):
    assert_same(rg.send_recv(sample(rg.rank(), (BULK,)), peer, peer), sample(peer, (BULK,)))
    return communicator_of([rg.rank(), peer], "pair").connection.link is not None


@pytest.mark.ranks(4)
def test_by_default_the_backend_carries_nothing():
    peer = rg.rank() ^ 1
    assert (use([3, 2, 1, 0]), use_pair(peer)) == (True, True)
    world, pair = communicator_of(range(4)).connection, communicator_of([rg.rank(), peer], "pair").connection
    spy = mock.Mock()
    with mock.patch.object(world, "transport", spy), mock.patch.object(pair, "transport", spy):
        for x in (torch.ones(4), torch.ones(4 * BULK)):
            for collective in (rg.all_reduce, rg.all_reduce_, rg.reduce_scatter, rg.broadcast_, rg.gather):
                collective(x)
            rg.all_to_all(x.chunk(4))
            rg.redistribute(x, rg.Layout([0, 1, 2, 3], rg.Shard(0)), rg.Layout([3, 1], rg.Replicate()))
            rg.send_recv(x, peer, peer)
    assert spy.method_calls == []


@pytest.mark.ranks(4, launchers=NATURAL, init=None)
def test_one_rank_can_turn_it_off_for_its_own_groups(monkeypatch):
    monkeypatch.setenv("RANKGROUP_SHARED_MEMORY", " FALSE " if harness.number == 3 else " ")
    rg.init(shared_memory="no" if harness.number == 2 else True)
    half, peer = [rg.rank() & 2, rg.rank() | 1], rg.rank() ^ 2
    assert (use(range(4)), use(half), use({rg.rank(), peer}), use_pair(peer)) == (False, rg.rank() < 2, False, False)


@pytest.mark.ranks(1, init=None)
def test_a_setting_that_means_nothing_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="shared_memory must be True or False, got 'auto'"):
        rg.init(shared_memory="auto")
    monkeypatch.setenv("RANKGROUP_SHARED_MEMORY", "2")
    with pytest.raises(ValueError, match="RANKGROUP_SHARED_MEMORY must be True or False, got '2'"):
        rg.init()


@pytest.mark.ranks(4, launchers=["torchrun"], init=None)
@pytest.mark.parametrize("setting", ["1", "0"])
def test_a_library_without_init_follows_the_variable(setting, monkeypatch, tmp_path):
    monkeypatch.setenv("RANKGROUP_SHARED_MEMORY", setting)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=harness.number, world_size=4)
    try:
        assert use(range(4)) == (setting == "1")
        sync()
    finally:
        torch.distributed.destroy_process_group()


def refusing(owner, name):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "forbidden here")

    return mock.patch.object(owner, name, refuse)


@contextlib.contextmanager
def small_files():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def no_address_space():
    refusal = OSError(errno.ENOMEM, "Cannot allocate memory")
    return mock.patch.multiple(_native, Group=mock.Mock(side_effect=refusal), Link=mock.Mock(side_effect=refusal))


# The rank that meets the obstacle, and words from its reason. Rank 1 is the one that creates the memory.
OBSTACLES = {
    "no sockets": (2, "forbidden here", lambda: refusing(shm_mailbox, "_new_socket")),
    "no memfd": (1, "forbidden here", lambda: refusing(_native, "create_memory")),
    "ulimit -f": (1, "File too large", small_files),
    "no passing of descriptors": (1, "forbidden here", lambda: refusing(socket, "send_fds")),
    "the creator is another user": (1, "another user", lambda: mock.patch("os.geteuid", return_value=12345)),
    "a peer is another user": (2, "has not arrived", lambda: mock.patch("os.geteuid", return_value=12345)),
    "no address space": (2, "Cannot allocate memory", no_address_space),
    "no extension": (2, "without its C extension", lambda: mock.patch.object(shm_segment, "IS_COMPILED", False)),
    "no locks": (2, "forbidden here", lambda: refusing(shm_segment.fcntl, "lockf")),
}


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_if_one_member_cannot_all_use_the_backend(obstacle):
    rank, words, make = OBSTACLES[obstacle]
    before = segments(), len(segment_files())
    with make() if rg.rank() == rank else contextlib.nullcontext():
        assert rg.rank() == 0 or not use([3, 1, 2])
        assert rg.rank() in (0, 3) or not use_pair(3 - rg.rank())
    assert rg.rank() != rank or words in communicator_of([1, 2, 3]).connection.obstacle_to_sharing
    assert (segments(), len(segment_files())) == before
    rg.Group([1, 2, 3]).free()
    assert rg.rank() == 0 or use([1, 2, 3])  # they decide again


@pytest.mark.ranks(4, launchers=["torchrun"], init=None)
def test_two_jobs_with_the_same_groups_never_meet(tmp_path):
    job, rank = divmod(harness.number, 2)
    rg.init(rank=rank, world_size=2, address=torch.distributed.FileStore(str(tmp_path / f"job{job}"), 2))
    for step in range(100):
        assert rg.all_gather((job, step)) == [(job, step)] * 2
    files = sync({path.stat().st_ino for path in segment_files()})
    assert (len(files[0]), files[0] == files[1], files[0] & files[2]) == (1, True, set())
