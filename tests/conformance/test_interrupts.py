"""An exception from the program's signal handler arrives unchanged, and leaves the group working or cleanly broken."""

import contextlib
import functools
import itertools
import math
import random
import signal
import sys
import time

import pytest
import torch

import rankgroup as rg
from rankgroup._communicator.ranks import resolve

from ..internals import sync
from ..matrix import NATURAL
from ..oracle import assert_usable

pytestmark = pytest.mark.transport


class Preempted(Exception):
    pass


def raising(error, *_):
    raise error


def deleting_its_arguments(number, frame):
    del number, frame
    raise RuntimeError("preempted")


@contextlib.contextmanager
def alarm(handler, seconds, interval=0):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, interval)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.ranks(4, restart=True, launchers=NATURAL)
@pytest.mark.parametrize("exists", [True, False], ids=["call", "creation"])
def test_a_handlers_exception_gets_through_a_wait(exists):
    def behind_an_async_call(peer):
        rg.barrier(group=[1, 2, peer], timeout=math.inf, async_op=True)
        rg.barrier(group=[1, 2, peer], timeout=math.inf)

    # The classes include those that the backends and the store raise.
    cases = [
        (Preempted(), lambda: rg.barrier(group=[1, 0], timeout=math.inf)),
        (RuntimeError(), lambda: rg.all_reduce_(torch.ones(1), group=[1, 2], timeout=math.inf)),
        (TimeoutError(), lambda: rg.recv(0, timeout=math.inf)),
        (ValueError(), lambda: rg.send(1, 2, timeout=math.inf)),
        (Preempted(), lambda: behind_an_async_call(3)),
    ]
    if exists:
        for group in ([1, 0], [1, 2], [1, 3], [1, 2, 3]):
            rg.barrier(group=group)
        for peer in (0, 2):
            if rg.rank() in (1, peer):
                rg.send_recv(None, *[1 + peer - rg.rank()] * 2)
    if rg.rank() == 1:
        with pytest.warns(RuntimeWarning, match="rank 1 raised Preempted"):  # noqa: PT031
            for error, call in cases:
                with alarm(functools.partial(raising, error), 0.03), pytest.raises(type(error)) as caught:
                    call()
                assert (caught.value, error.args) == (error, ())
            with pytest.raises(rg.GroupBrokenError):
                rg.barrier(group=[1, 2, 3])
        with alarm(deleting_its_arguments, 0.03), pytest.raises(RuntimeError, match=r"^preempted$"):
            rg.barrier(group=[1, 3], timeout=math.inf)
    sync()
    if rg.rank() == 0:
        with pytest.raises((rg.PeerFailedError, rg.GroupBrokenError), match="rank 1 raised Preempted"):  # noqa: PT012
            rg.barrier(group=[1, 0], timeout=math.inf)
            rg.barrier(group=[1, 0], timeout=math.inf)
    assert_usable()


@pytest.mark.ranks(4, restart=True, launchers=NATURAL)
def test_a_handler_may_send_with_another_tag_while_a_send_waits():
    other = rg.rank() ^ 1
    rg.send_recv(None, other, other)
    if rg.rank() % 2:
        with alarm(lambda *_: rg.send("stop", other, tag=1), 0.2):
            rg.send("data", other)
    else:
        assert [rg.recv(other, tag=1), rg.recv(other)] == ["stop", "data"]


class SlowToPickle:
    def __reduce__(self):
        time.sleep(60)


@pytest.mark.ranks(1)
def test_a_handlers_exception_is_not_taken_for_a_bad_value():
    for call in (rg.all_gather, lambda value: rg.send(value, 0)):
        with alarm(lambda *_: raising(ValueError("preempted")), 0.01), pytest.raises(ValueError, match=r"^preempted$"):
            call(SlowToPickle())
    assert_usable()


CALLS = {
    "sync": lambda: rg.all_reduce_(torch.ones(2)).tolist() == [rg.world_size()] * 2,
    "async": lambda: rg.all_reduce(torch.ones(2), async_op=True).wait().tolist() == [rg.world_size()] * 2,
}

needs_python_3_11 = pytest.mark.skipif(
    sys.version_info < (3, 11),
    reason="Python 3.10 skips any __exit__ if a handler raises while an exception reaches it",
)


@pytest.mark.ranks(1, restart=True)
@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize(
    "times", [1, pytest.param(2, marks=needs_python_3_11)], ids=["once", "again during the clean-up"]
)
def test_a_loop_survives_interrupts_at_random_moments(kind, times):
    def interrupt(*_):
        nonlocal left
        if left := left - 1:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-5))
        if is_calling:
            raise KeyboardInterrupt

    rng, is_calling = random.Random(0), False
    with alarm(interrupt, 0):
        for _ in range(1000):
            left = times
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4))
            while left:
                try:
                    is_calling = True
                    is_right = CALLS[kind]()
                    is_calling = False
                except KeyboardInterrupt:
                    is_calling, is_right = False, True
                assert is_right
            assert CALLS["sync"]()


def interrupt_at(point, call):
    """Raise at that one of the places where Python runs signal handlers. Returns False if the call has fewer."""
    points = itertools.count()

    def hook(frame, event, _):
        if event in ("call", "c_return") and "rankgroup" in frame.f_globals["__name__"] and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(hook)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.ranks(4, restart=True, launchers=NATURAL)
@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.soak)])
def test_after_an_interrupt_anywhere_the_group_works_or_is_broken_for_both(stride):
    def until_both_stop(group):
        """A call that never began leaves the ranks one call apart, so they agree on the end through the data."""
        while (total := rg.all_reduce_(torch.tensor([1.0, 1.0]), group=group, timeout=20).tolist()) != [2, 2]:
            assert total == [2, 1]

    outcomes = set()
    for point in range(0, 130 if rg.rank() < 2 else 0, stride):
        group = resolve((0, 1), f"point{point}", rg.rank())  # a new communicator for each try
        rg.barrier(group=group)
        try:
            if rg.rank() == 0:
                interrupt_at(point, lambda group=group: rg.all_reduce_(torch.tensor([1.0, 0.0]), group=group))
            until_both_stop(group)
            outcomes.add((point, "works"))
        except (rg.PeerFailedError, rg.GroupBrokenError) as error:
            assert "rank 0 raised KeyboardInterrupt" in str(error)  # noqa: PT017
            outcomes.add((point, "broken"))
    first, second, *_ = sync(outcomes)
    assert first == second
    assert {outcome for _, outcome in first} == {"works", "broken"}
