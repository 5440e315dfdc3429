"""`dist.*` calls on an accelerator go to the group's own backend, which here is torch's fake one: it does nothing."""

import re
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankgroup as rg
from rankgroup.torch import private

from ..internals import current, polled, sync
from ..torch_backend.calls import all_gather_single
from ..torch_backend.worlds import everyones_warnings
from .probes import module, never_waiting_for_the_device, recorded_launches

pytestmark = [pytest.mark.only_on("fake"), pytest.mark.ranks(4, launchers=["torchrun"], restart=True)]


def new_group(seconds=60):
    """As `rankgroup run` makes it for a script that asks for the accelerator's backend."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    timeouts = {"fake": lambda: timedelta(seconds=seconds)}  # the fake backend keeps none
    with mock.patch.multiple(private, _may_serve=[lambda size: True], timeouts_of=lambda group: timeouts):
        return dist.new_group(backend="fake:fake")


def history():
    (only,) = current.job().communicators.observer._histories.values()
    return only


def test_a_call_is_recorded_and_passed_on_without_waiting_for_a_peer():
    group = new_group()
    x, whole, before = torch.ones(2), torch.zeros(8), current.job().communicators.current()
    with recorded_launches() as launches, never_waiting_for_the_device():
        for turn in range(4):  # one rank at a time
            if rg.rank() == turn:
                dist.all_reduce(x, group=group)
                all_gather_single(whole, x, group=group, async_op=True).wait()
                group.send([x], (turn + 1) % 4, 0)
            sync()
    names = [call.name for call in current.job().communicators.recorder.recent()][-3:]
    assert (names, launches, x.tolist()) == (["all_reduce_", "all_gather", "send"], [], [1, 1])
    assert polled(lambda: set(history()._confirmed.values()) == {2})(30)
    assert current.job().communicators.current() == before  # so it needs no Gloo


def test_a_capture_is_left_alone_and_ends_the_comparison(monkeypatch):
    group = new_group()
    dist.all_reduce(x := torch.ones(2), group=group)
    monkeypatch.setattr(module(), "is_current_stream_capturing", lambda: rg.rank() == 0)
    dist.all_reduce(x, group=group)
    monkeypatch.undo()
    dist.broadcast(x, group_src=0, group=group)  # as the second call on rank 0, and the third on the others
    assert history().count == (3 if rg.rank() else 2)
    assert polled(lambda: history().status == "unreliable" or rg.rank() == 2)(30)
    sync()


def test_launches_in_opposite_orders_are_named_before_the_backends_timeout():
    groups, x = [new_group(3), new_group(3)], torch.ones(2)
    sync()
    with everyones_warnings() as logged:
        for group in groups[:: -1 if rg.rank() == 3 else 1]:
            dist.all_reduce(x, group=group)
        assert rg.rank() == 1 or polled(lambda: not current.job().communicators.observer._launches.calls)(30)
    assert len(logged) == 2  # one for each group
    for text in logged:
        assert "has launched two calls in the opposite order" in text
        assert re.search(r"rank 3: all_reduce_ #1 on .*, at \w+.py:\d+; then all_reduce_ #1", text)
