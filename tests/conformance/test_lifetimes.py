"""Groups never leak."""

import contextlib
import math
import os
import resource
import time
from unittest import mock

import pytest
import torch

import rankgroup as rg

from ..internals import current, sync
from ..matrix import NATURAL
from ..natives import native_sum
from ..oracle import assert_usable
from ..resources import MAX_WORKERS, assert_flat, held, workers

pytestmark = [pytest.mark.transport, pytest.mark.routine_under("python", "torchrun", "mpirun")]

BYTES_A_GROUP = {"torch": 1024, "horovod": 256, "mpi": 64}  # torch and Horovod keep a little of every group themselves


def cycle(times):
    for turn in range(times):
        group = rg.Group([[2, 1], [0, 2], [1, 0]][turn % 3])
        if group.is_member:
            assert rg.all_reduce(torch.ones(1), group=group, async_op=True).wait().item() == 2
            if turn % 10 == 0:
                assert native_sum(group.native, 1.0) == 2
            group.free()


@pytest.mark.ranks(3, launchers=NATURAL, restart=True, timeout=600)
@pytest.mark.parametrize("cycles", [60, pytest.param(1000, marks=pytest.mark.soak)])
def test_creating_using_and_freeing_leaves_nothing(cycles):
    cycle(12 if cycles < 100 else 300)  # until the allocator has settled on its arenas
    for _ in range(2 * cycles):  # to fill PyTorch's own recorder, a ring of 2,000
        rg.barrier(async_op=True).wait()
        if rg.backend() == "torch":  # it does not see calls that go through shared memory
            torch.distributed.all_reduce(torch.ones(1))
    before = held()
    cycle(cycles // 2)
    halfway = held()
    cycle(cycles // 2)
    after = held()
    print(f"rank {rg.rank()}: {before} -> {halfway} -> {after}")
    assert_flat(before, after, memory=3 << 20)
    if cycles >= 1000:  # and so PyTorch's ring is full
        growth = min(halfway.heap - before.heap, after.heap - halfway.heap)  # only a leak shows in both halves
        assert growth / (cycles / 2 * 2 / 3) < BYTES_A_GROUP[rg.backend()]


@pytest.mark.ranks(3, launchers=NATURAL)
def test_async_calls_start_no_thread_each():
    """torch leaks a little for every thread that has called Gloo."""
    seen = set()
    for _ in range(100):
        work = rg.barrier(async_op=True)
        seen |= workers()
        work.wait()
    assert 0 < len(seen) <= MAX_WORKERS


@pytest.mark.soak
@pytest.mark.ranks(3, launchers=NATURAL, timeout=600)
def test_async_calls_leave_nothing_on_the_heap():
    sizes = []
    for _ in range(2):  # the first fills the recorders
        for _ in range(2500):
            rg.barrier(async_op=True).wait()
        sizes.append(held().heap)
    assert sizes[1] - sizes[0] < 2500 * 32


@pytest.mark.ranks(3, launchers=NATURAL, init=None)
def test_init_and_shutdown_leave_nothing():
    counts = []
    for _ in range(4):
        rg.init()
        cycle(3)
        rg.barrier(group=[0, 1])  # one that is never freed
        counts.append(held()[:4])
        rg.shutdown()
    assert counts[1] == counts[3]


@pytest.mark.ranks(3, launchers=NATURAL, restart=True)
def test_asking_ten_thousand_times_makes_one_native_group():
    backend, made = current.job().backend, []
    connect = backend.create_group
    backend.create_group = lambda spec, seconds: made.append(spec.members) or connect(spec, seconds)
    sync()
    if rg.rank() > 0:
        natives = [rg.Group([[1, 2], [2, 1]][turn % 2]).native for turn in range(10_000)]
        assert all(native is natives[0] for native in natives)
        assert_usable([2, 1])
        assert made == [(1, 2)]


@pytest.mark.ranks(4, launchers=NATURAL, restart=True)
def test_threads_do_not_grow_with_pending_calls_or_tags():
    other, tags = rg.rank() ^ 1, range(200)
    rg.send_recv(None, other, other)
    receives = [rg.recv(other, tag=tag, async_op=True) for tag in tags]
    sends = [rg.send(-tag, other, tag=1000 + tag, async_op=True) for tag in tags]
    own = [rg.recv(rg.rank(), tag=tag, async_op=True) for tag in tags]
    barriers = [rg.barrier(async_op=True) for _ in tags]
    seen = workers()
    for tag in reversed(tags):
        rg.send(tag, rg.rank(), tag=tag)
        rg.send(tag, other, tag=tag)
        assert rg.recv(other, tag=1000 + tag) == -tag
    assert [work.wait() for work in receives] == [work.wait() for work in own] == list(tags)
    assert [work.wait() for work in sends + barriers] == [None] * 400
    assert len(seen | workers()) <= MAX_WORKERS + 4  # on Gloo, a thread waits for each direction's transfer


@contextlib.contextmanager
def descriptors_left(count):
    """Under the soft limit."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 20, limits[1]))
    taken = []
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)


@pytest.mark.ranks(4, launchers=NATURAL, restart=True)
def test_a_soft_limit_on_descriptors_is_raised_for_a_new_group():
    with descriptors_left(2):
        assert_usable([rg.rank() & 2, rg.rank() | 1])


@pytest.mark.ranks(4, launchers=NATURAL, restart=True)
def test_a_member_that_is_out_of_descriptors_is_named_at_once(placement):
    # MPI opens none for a group. On Horovod a pair is always Gloo's.
    uses_gloo = placement.launcher.name in ("torchrun", "horovodrun-gloo")
    cases = [
        (0, [0, 1], uses_gloo, lambda: rg.barrier(group=[0, 1], timeout=math.inf)),
        (3, [1, 2, 3], uses_gloo, lambda: rg.barrier(group=[1, 2, 3], timeout=math.inf)),
        (1, [1, 2], rg.backend() != "mpi", lambda: rg.send_recv(0, *[3 - rg.rank()] * 2, timeout=math.inf)),
    ]
    for spare, members, fails, call in cases:
        sync()
        started = time.monotonic()
        with contextlib.ExitStack() as stack:
            if rg.rank() == 1:
                stack.enter_context(descriptors_left(spare))
                # A hard limit that was really lowered could not be raised again.
                soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
                stack.enter_context(
                    mock.patch.multiple(resource, getrlimit=lambda _, n=soft: (n, n), setrlimit=mock.DEFAULT)
                )
            if rg.rank() in members and fails:
                with pytest.raises(rg.PeerFailedError, match=r"rank 1 cannot open .*ulimit -n") as caught:
                    call()
                assert caught.value.ranks == (1,)
            elif rg.rank() in members:
                call()
        assert time.monotonic() - started < 5
    assert_usable()


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
def test_a_member_whose_backend_fails_to_connect_is_named_at_once():
    backend, started = current.job().backend, time.monotonic()
    if rg.rank() == 2:
        backend.create_group = mock.Mock(side_effect=RuntimeError("no memory"))
    if rg.rank() in (1, 2):
        with pytest.raises(rg.PeerFailedError, match="on rank 2, torch raised RuntimeError: no memory") as caught:
            rg.barrier(group=[1, 2], timeout=30)
        assert (caught.value.ranks, time.monotonic() - started < 5) == ((2,), True)
    assert_usable()
