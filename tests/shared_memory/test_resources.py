"""What shared memory costs, and who can get at it."""

import gc
import os
import resource
import stat
import time
from unittest import mock

import pytest
import torch

import rankgroup as rg

from ..internals import communicator_of, sync
from ..oracle import assert_usable
from ..resources import segment_files, segments

pytestmark = [pytest.mark.ranks(4, launchers=["torchrun"], restart=True), pytest.mark.shared_memory]

MIB = 1 << 20


def test_memory_is_bounded_touched_only_when_used_and_released_by_free():
    group, before, files = rg.Group([1, 2, 3]), segments(), set(segment_files())
    gc.disable()  # `free` must not depend on it
    try:
        if group.is_member:
            rg.all_reduce(torch.ones(1), group=group)
            (file,) = set(segment_files()) - files
            assert sum(segments()) - sum(before) == file.stat().st_size <= 3 * 8 * MIB
            assert file.stat().st_blocks * 512 < MIB // 8
            rg.barrier(group=group)
            for call in (rg.all_reduce, rg.all_gather):
                call(torch.ones(4 * MIB), group=group)
            assert MIB < file.stat().st_blocks * 512 <= 3 * 8 * MIB
            group.free()
        assert (segments(), set(segment_files())) == (before, files)
    finally:
        gc.enable()


def test_it_has_no_name_and_only_its_owner_may_open_it():
    (file,) = segment_files()
    assert (file.stat().st_nlink, stat.S_IMODE(file.stat().st_mode)) == (0, 0o600)
    assert not os.get_inheritable(int(file.name))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_inherits_none_of_it():
    rg.send_recv(None, rg.rank() ^ 1, rg.rank() ^ 1)
    assert len(segments()) == len(segment_files()) == 2
    if (child := os.fork()) == 0:
        os._exit(len(segments()) + len(segment_files()))
    assert os.waitpid(child, 0)[1] == 0
    if rg.rank() == 0:
        time.sleep(0.2)  # so that the peers ask whether this rank is still there
    assert_usable()


def test_a_long_wait_sleeps():
    sync()
    if rg.rank() == 0:
        time.sleep(1)
    before = resource.getrusage(resource.RUSAGE_THREAD)
    rg.barrier()
    after = resource.getrusage(resource.RUSAGE_THREAD)
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 0.1


def test_a_waiting_recv_sleeps_until_a_new_call_wakes_it():
    peer = rg.rank() ^ 1
    rg.send_recv(None, peer, peer)
    link = communicator_of([rg.rank(), peer], "pair").connection.link
    with mock.patch.object(link, "poll_first", wraps=link.poll_first) as polls:
        waiting = rg.recv(peer, tag=1, async_op=True)
        time.sleep(1)
        assert polls.call_count < 20
    with mock.patch.object(link, "wake", wraps=link.wake) as wake:
        assert rg.send_recv(rg.rank(), peer, peer) == peer
    assert mock.call(sender=False) in wake.call_args_list
    rg.send("last", peer, tag=1)
    assert waiting.wait() == "last"
