"""A bond's channel: made at first use, by the members alone, and released by `free`."""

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
    bond = watch.bond
    if bond.channel is not None:
        return bond.channel
    watch.wait(lambda seconds: bond.making.acquire(timeout=seconds))  # another of a pair's lanes may be at it
    try:
        watch.heed_verdict()
        channel = bond.channel or _meet_and_build(watch)
    finally:
        bond.making.release()
    watch.call.making = bond.blueprint.key if bond.blueprint else None
    return channel


def _meet_and_build(watch: Watch) -> Channel:
    bond, control = watch.bond, watch.control
    meeting = Meeting(bond.name, bond.members, control.backend.rank)

    def blueprint() -> Blueprint:
        has_native = not bond.is_pair and bond.builder.backend is control.backend
        return Blueprint(bond.members, bond.name, meeting.key, has_native)

    def meet(store: Store) -> bool:
        go = meeting.advance(store)
        if go and meeting.leads:
            bond.builder.order(store, "make", blueprint())
        return go

    # Native making cannot be cancelled, so nobody enters it before all are known to be coming.
    with watch:
        try:
            watch.wait(control.clerk.until(meet))
        except BaseException:
            too_late = control.clerk.attempt(meeting.withdraw) is False
            if too_late and not bond.builder.backend.makes_in_order:
                _build(watch, blueprint())  # or the peers would wait in it
            raise
        return _build(watch, blueprint())


def release(watch: Watch) -> None:
    """To be called once every member is known to be freeing the group."""
    bond, control, blueprint = watch.bond, watch.control, watch.bond.blueprint
    assert blueprint is not None

    def order(store: Store) -> bool:
        bond.builder.order(store, "close", blueprint)
        return True

    watch.peers_may_leave = True
    with watch:
        # The program's store may go with its world, as soon as its host has seen that all are done.
        with contextlib.suppress(*([] if control.board.fresh else [StoreLostError])):
            watch.wait(control.board.part(blueprint.key, len(bond.members)))
        if bond.builder.backend.makes_in_order and control.backend.rank == bond.members[0]:
            watch.wait(control.clerk.until(order))
        _count_on_helpers(watch)
        bond.builder.close(blueprint, watch.wait)
    bond.channel = bond.blueprint = None


def _build(watch: Watch, blueprint: Blueprint) -> Channel:
    bond = watch.bond
    bond.blueprint, watch.call.making = blueprint, blueprint.key
    _count_on_helpers(watch)
    bond.channel = bond.builder.make(blueprint, watch.call.deadline.remaining, watch.wait)
    watch.helpers = ()
    return bond.channel


def _count_on_helpers(watch: Watch) -> None:
    backend = watch.bond.builder.backend
    if backend.makes_everywhere:
        watch.helpers = sorted(set(range(backend.size)) - set(watch.bond.members))
