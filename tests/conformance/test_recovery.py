"""`Group.recover` among ranks that all live. `tests/jobs/test_losing_ranks.py` kills and stops them."""

import contextlib
import math
import signal
from unittest import TestCase, mock

import pytest
import torch
import torch.distributed as dist

import rankgroup as rg
from rankgroup._communicator.watchdog import Watchdog

from ..internals import USES_SHARED_MEMORY, sync
from ..matrix import STATIC
from ..natives import native_sum
from ..oracle import BULK, assert_usable

pytestmark = [
    pytest.mark.ranks(4, restart=True, groups=STATIC),
    pytest.mark.transport,
    pytest.mark.routine_under(*(["torchrun dynamic"] if USES_SHARED_MEMORY else ["mpirun", "horovodrun-mpi static"])),
]

SOON = 0.3
TRIO = rg.Group([3, 1, 2])


def time_out_without(late, group):
    if rg.rank() in group and rg.rank() != late:
        with pytest.raises(rg.PeerTimeoutError):
            rg.all_reduce(torch.full((BULK,), -1.0), group=group, timeout=SOON)
    sync()


def answer_too_late(group):
    """The first call may still find what the others sent before they gave up."""
    with contextlib.suppress(rg.GroupBrokenError):
        rg.all_reduce(torch.full((BULK,), -1.0), group=group)
    with pytest.raises(rg.GroupBrokenError):
        rg.barrier(group=group)


def test_after_a_timeout_the_group_works_again_and_nothing_old_arrives():
    for group, late in [(TRIO, 1), (TRIO, 2), (rg.Group.world(), 0)]:  # while it is created, and once it has been
        time_out_without(late, group)
        if rg.rank() == late:
            answer_too_late(group)
        if group.is_member:
            assert group.recover() == group
            assert torch.equal(rg.all_reduce(torch.ones(BULK), group=group), torch.full((BULK,), group.size))
            assert native_sum(group.native, 1.0) == group.size
        sync()


def test_a_late_member_is_excluded_and_the_others_keep_their_order():
    time_out_without(1, TRIO)
    if rg.rank() in (2, 3):
        survivors = TRIO.recover(timeout=SOON)
        assert survivors == rg.Group([3, 2])
        assert rg.all_gather(rg.rank(), group=survivors) == [3, 2]  # in static mode too
        with pytest.raises(rg.GroupBrokenError):
            rg.barrier(group=TRIO)
        assert TRIO.recover(timeout=30) == survivors  # without waiting for rank 1 again
        dist.all_reduce(total := torch.ones(1), group=rg.as_process_group(survivors))
        assert total == 2
        if dist.get_backend() == "gloo":
            dist.monitored_barrier(rg.as_process_group(survivors))
        with pytest.raises(rg.MismatchError):
            dist.all_reduce(torch.ones(rg.rank()), group=rg.as_process_group(survivors))
    sync()
    if rg.rank() == 1:
        for _ in range(2):
            with pytest.raises(rg.ExcludedError, match="rank 1 came too late, and ranks 2, 3 went on without it"):
                TRIO.recover()
    assert_usable()


@pytest.mark.ranks(4, restart=True, init={"checks": False, "shared_memory": False})
@pytest.mark.parametrize("is_numpys", [False, True])
def test_a_member_that_comes_after_the_others_gave_up_does_not_write_to_their_tensors(is_numpys):
    pair, x = rg.Group([1, 2]), torch.full((BULK,), float(rg.rank()))
    x = torch.from_numpy(x.numpy()) if is_numpys else x
    rg.barrier(group=pair)
    if rg.rank() == 2:
        with pytest.raises(rg.PeerTimeoutError):
            rg.broadcast_(x[1:], 1, group=pair, timeout=SOON)
        assert pair.recover(timeout=SOON) == rg.Group([2])
        x.fill_(7)
    sync()
    if rg.rank() == 1:
        with contextlib.suppress(rg.Error), mock.patch.object(Watchdog, "check", return_value=math.inf):
            rg.broadcast_(x[1:], 1, group=pair)  # as if it had been stopped just before its transfer
    rg.barrier()
    assert rg.rank() != 2 or x.eq(7).all()


def test_members_that_wait_for_one_in_recover_are_released():
    """Rank 0 is interrupted outside any call. The others wait for it on the world, on a subgroup, and in a recv."""
    world, pending = rg.Group.world(), None
    if rg.rank() == 0:
        pending = rg.all_gather("never answered", async_op=True)
    else:
        waits = {1: lambda: rg.recv(0), 2: lambda: rg.barrier(group=[2, 0]), 3: lambda: rg.all_gather("too few")}
        with pytest.raises((rg.GroupBrokenError, rg.PeerFailedError), match="has called recover on"):
            waits[rg.rank()]()
    assert world.recover() == world
    if pending:
        with pytest.raises(rg.GroupBrokenError):
            pending.wait()
    assert rg.send_recv(rg.rank(), rg.rank() ^ 1, rg.rank() ^ 1) == rg.rank() ^ 1
    if rg.rank() in (0, 2):
        assert_usable(rg.Group([2, 0]).recover())
    assert_usable()


def test_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    if rg.rank() == 1:
        previous = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, SOON)
        with pytest.raises(KeyboardInterrupt):
            rg.barrier()
        signal.signal(signal.SIGALRM, previous)
    assert_usable(rg.Group.world().recover())


def test_a_rank_that_has_shut_down_is_not_waited_for():
    world = rg.Group.world()
    if rg.rank() != 0:
        with pytest.raises(rg.PeerFailedError):
            rg.barrier()
        assert world.recover(timeout=600) == rg.Group([1, 2, 3])
        assert_usable([1, 2, 3])
    rg.shutdown()


def test_it_leaves_healthy_groups_and_messages_alone():
    native = TRIO.native if TRIO.is_member else None
    message = rg.recv(3, async_op=True) if rg.rank() == 1 else None
    time_out_without(0, rg.Group.world())
    if TRIO.is_member:
        assert rg.Group.world().recover(timeout=2) == rg.Group([1, 2, 3])
        assert TRIO.native is native
    if rg.rank() == 3:
        rg.send("still expected", 1)
    assert message is None or message.wait() == "still expected"
    sync()


def test_a_call_that_only_one_survivor_has_made_on_the_smaller_group_raises():
    if TRIO.is_member:
        rg.barrier(group=TRIO)
        pending = rg.all_reduce(1, group=TRIO, async_op=True) if rg.rank() == 1 else None
        sync()
        assert_usable(rg.Group.world().recover(timeout=1))
        if pending:
            with pytest.raises(rg.GroupBrokenError):
                pending.wait()
    else:
        sync()
    sync()


@pytest.mark.ranks(1, 4)
def test_mistakes_and_a_group_of_one():
    alone = rg.Group([rg.rank()])
    assert_usable(alone.recover())
    with pytest.raises(ValueError, match="timeout must be positive"):
        alone.recover(timeout=-1)
    if rg.rank() > 0:
        with pytest.raises(rg.InvalidGroupError, match="only members"):
            rg.Group([0]).recover()


@pytest.mark.ranks(4, restart=True, launchers=["torchrun"])
def test_the_log_has_the_groups_their_routes_and_the_lost_ranks():
    if rg.rank() in (2, 3):
        with TestCase().assertLogs("rankgroup", "DEBUG") as logs:
            TRIO.recover(timeout=SOON).free()
        lost, connected, freed = (record.getMessage() for record in logs.records)
        assert lost == "recover on [1, 2, 3]: ranks 2, 3 went on without rank 1"
        assert connected.startswith(f"rank {rg.rank()} has connected to [2, 3] by ")
        assert ("by shared memory" in connected) == USES_SHARED_MEMORY
        assert freed == f"rank {rg.rank()} has freed [2, 3]"
    sync()
