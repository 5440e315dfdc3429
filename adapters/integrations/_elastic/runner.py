"""Calling the program's function in one world after another, until it has returned on all ranks of one."""

import contextlib
import gc
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch

from ..._api import current
from ..._api.settings import Settings
from ..._errors import Error, ExcludedError, MismatchError, PeerFailedError, PeerTimeoutError, summarize
from ..._membership import elastic_protocol as protocol
from ..._membership.elastic_protocol import Alarm, Arrival, Member, Order
from ..._waiting import polled
from ...torch import store
from .world import World, end_running_job

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 1.0

_calls = itertools.count(1)


class Regroup(BaseException):
    """Raised at a commit on all ranks, to let newcomers in. It is no `Exception`, so that the program lets it pass."""


class UnfitError(ValueError):
    """What the program keeps cannot take the commit's values."""


class StateLostError(Error, RuntimeError):
    """Every rank that held some part of the last commit is lost."""


class Progress(Protocol):
    @property
    def _progress(self) -> tuple[int, int | None]:
        """The step that this rank has reached, and that of the commit which it holds."""


class Runner:
    def __init__(self, member: Member, connection: Any, settings: Settings) -> None:
        self._member, self._store, self._settings = member, connection, settings
        self._call = next(_calls)
        self._has_committed = False

    @staticmethod
    def find() -> "Runner | None":
        """None unless this process is a rank of a job whose members may change."""
        if (member := Member.own()) is None:
            return None
        running = current.joined()
        # Groups that the program has declared are of another world's ranks.
        settings = replace(running.settings, groups=None, job_ranks=None) if running else Settings().overridden()
        connection = store.connect(member.host, member.port, settings.timeout)
        return Runner(member, connection, settings) if connection.get(protocol.MODE) == b"on" else None

    def run(self, attempt: Callable[[World], T], progress: Progress, *, with_torch: bool) -> T:
        with _prepared():
            order = self._arrive(Arrival(self._member.number, self._call, "start", self._settings.timeout))
            while order.kind == "world":
                end_running_job()
                order, result = self._attempt(order, attempt, progress, with_torch)
                if order.kind == "finished":
                    return result[0]
        if order.kind == "finished":
            sys.stderr.write(f"rankgroup: this rank cannot join, since {order.text}\n")
            raise SystemExit(0)
        raise ExcludedError(order.text) if order.kind == "left out" else PeerFailedError(order.text)

    def note_commit(self, world: World) -> None:
        """The program has made one."""
        world.has_trained = True
        if not self._has_committed:
            self._has_committed = True
            self._store.set(protocol.committed_key(self._member.number), "1")

    def _attempt(
        self, order: Order, attempt: Callable[[World], T], progress: Progress, with_torch: bool
    ) -> tuple[Order, list[T]]:
        def alarm(missing: Sequence[int]) -> None:
            protocol.send(self._store, Alarm(order.world, [*missing]))

        def arrive(reason: Any, error: str = "") -> Order:
            timeout, (step, committed) = self._settings.timeout, progress._progress
            own = Arrival(self._member.number, self._call, reason, timeout, error, step, committed, world.has_trained)
            return self._arrive(own, world.watch_neighbour if reason == "done" else None)

        world = World(self._member, order, alarm)
        try:
            try:
                world.start(self._settings, with_torch=with_torch)
                result = attempt(world)
            except Regroup:
                return arrive("regroup"), []
            except Exception as error:
                is_own = not world.is_over
                if missing := world.timed_out_on().union(error.missing if isinstance(error, PeerTimeoutError) else ()):
                    alarm([*missing])
                following = arrive(_reason_for(error) if is_own else "error", summarize(error))
                if following.kind == "failed" and is_own and not isinstance(error, PeerFailedError):
                    raise
                return following, []
            if (following := arrive("done")).kind == "finished":
                world.keep()
            return following, [result]
        except SystemExit:
            with contextlib.suppress(RuntimeError):  # as from a signal handler, so it is replaced whatever its status
                self._store.set(protocol.left_key(self._member.number), "1")
            if not world.is_over and hasattr(world, "job"):
                world.keep()  # the peers may still need its pending calls
            raise
        finally:
            world.stop_listening()

    def _arrive(self, arrival: Arrival, meanwhile: Callable[[], None] | None = None) -> Order:
        orders: list[Order] = []

        def has_order() -> bool:
            orders.extend(filter(None, [protocol.take_order(self._store, arrival.member)]))
            return bool(orders)

        arrival.timeout = min(arrival.timeout, sys.float_info.max)  # JSON has no infinity
        try:
            protocol.send(self._store, arrival)
            is_ready = polled(has_order, longest_sleep=0.02)
            while not is_ready(_SECONDS_BETWEEN_LOOKS):
                if meanwhile:
                    meanwhile()
        except RuntimeError as error:
            raise PeerFailedError(f"the supervisor that leads the job has gone: {summarize(error)}") from None
        return orders[0]


def _reason_for(error: Exception) -> str:
    """A lost rank shows as an error of ours or of a backend's. Those, and DDP's, are all of these two classes."""
    if isinstance(error, StateLostError):
        return "fatal"
    may_be_a_loss = isinstance(error, RuntimeError | TimeoutError) and not isinstance(error, MismatchError)
    return "error" if may_be_a_loss else "fault"


@contextlib.contextmanager
def _prepared() -> Iterator[None]:
    """Do now what would hold up all ranks later."""
    torch.optim.SGD([torch.zeros(1, device="cpu")], lr=0.0).step()  # the first optimizer imports for seconds
    # Each change of members collects garbage, which is slow only because of all that has been imported.
    freezes = not gc.get_freeze_count()
    if freezes:
        gc.freeze()
    try:
        yield
    finally:
        if freezes:
            gc.unfreeze()
