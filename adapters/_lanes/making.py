"""A lane's channel: made at first use, by the members alone, and released by `free`."""

from __future__ import annotations

import contextlib
from typing import Any

from .._base.backend import Blueprint, Channel
from .._base.meeting import Meeting
from .._base.store import Store
from .._control.threads import StoreLostError
from .watch import Watch


class Make:
    """The task that only brings a group into being."""

    def communicate(self, watch: Watch) -> None:
        self._channel = connect(watch)

    def result(self) -> Any:
        return None


class Native(Make):
    def result(self) -> Any:
        return self._channel.native()


def connect(watch: Watch) -> Channel:
    lane, control = watch.lane, watch.control
    if lane.channel is not None:
        return lane.channel
    meeting = Meeting(lane.name, lane.members, control.backend.rank)

    def meet(store: Store) -> bool:
        go = meeting.advance(store)
        if go and meeting.leads:
            control.builder.order(store, "make", Blueprint(lane.members, lane.name, meeting.key))
        return go

    # Native making cannot be cancelled, so nobody enters it before all are known to be coming.
    with watch.translating():
        try:
            watch.wait(control.clerk.until(meet))
        except BaseException:
            too_late = control.clerk.attempt(meeting.withdraw) is False
            if too_late and not control.backend.makes_in_order:
                _build(watch, meeting.key)  # or the peers would wait in it
            raise
        return _build(watch, meeting.key)


def release(watch: Watch) -> None:
    """To be called once every member is known to be freeing the group."""
    lane, control, blueprint = watch.lane, watch.control, watch.lane.blueprint
    assert blueprint is not None

    def order(store: Store) -> bool:
        control.builder.order(store, "close", blueprint)
        return True

    watch.peers_may_leave = True
    with watch.translating():
        # The program's store may go with its world, as soon as its host has seen that all are done.
        with contextlib.suppress(*([] if control.board.fresh else [StoreLostError])):
            watch.wait(control.board.part(blueprint.key, len(lane.members)))
        if control.backend.makes_in_order and control.backend.rank == lane.members[0]:
            watch.wait(control.clerk.until(order))
        _count_on_helpers(watch)
        control.builder.close(blueprint, watch.wait)
    lane.channel = lane.blueprint = None


def _build(watch: Watch, key: str) -> Channel:
    lane = watch.lane
    lane.blueprint = Blueprint(lane.members, lane.name, key)
    watch.call.making = key
    _count_on_helpers(watch)
    lane.channel = watch.control.builder.make(lane.blueprint, watch.call.deadline.remaining, watch.wait)
    watch.helpers = ()
    return lane.channel


def _count_on_helpers(watch: Watch) -> None:
    backend = watch.control.backend
    if backend.makes_everywhere:
        watch.helpers = sorted(set(range(backend.size)) - set(watch.lane.members))
