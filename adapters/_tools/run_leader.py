"""Deciding who is in each world of an elastic job. See `_membership/elastic_protocol.py`.

A world ends when a member is lost or raises, or when all come back from a commit to let newcomers in. Once every member
has arrived or is lost, the leader opens the next world's store, and gives each its rank.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _exit_status
from .._errors import name_ranks
from .._membership import elastic_protocol as protocol
from .._membership.elastic_protocol import Alarm, Application, Arrival, Due, Order
from .._membership.store import Store
from .._waiting import Deadline
from .run_join import Admissions
from .run_notes import say
from .run_outcome import SECONDS_OF_ABSENCE, Heartbeats
from .supervisor import explain_status

_SECONDS_TO_LEAVE = 2.0  # then the world's store closes, which releases those that are blocked in it
_SECONDS_IF_BLAMED = 2.0  # a rank that has only waited for another arrives sooner than that
_SECONDS_IF_UNHEARD = 3.0  # of a member's supervisor, once the world is over
_SECONDS_TO_RAISE = 3.0
_SECONDS_TO_START = 60.0  # for a newcomer that the job waits for, beyond the timeout


class _Loss(NamedTuple):
    text: str
    status: int
    world: int


class _Newcomer(NamedTuple):
    origin: str
    due_since: float


class Leader:
    def __init__(self, nodes: dict[int, int], min_ranks: int, heartbeats: Heartbeats, serve: Callable[[], Any]) -> None:
        """`nodes` has each member's node. `serve` opens a new store."""
        self._nodes, self._min_ranks, self._heartbeats, self._serve = nodes, min_ranks, heartbeats, serve
        self._full_size = len(nodes)
        self._admissions = Admissions()
        self._members = [*nodes]  # by rank. The longest-serving come first
        self._newcomers: dict[int, _Newcomer] = {}  # those that are due or waiting
        self._unproven: set[int] = set()  # newcomers that have been let in, and have not trained yet
        self._dropped: deque[int] = deque(maxlen=64)
        self._changes: deque[str] = deque(maxlen=5)
        self._losses: list[_Loss] = []  # since the job last trained at its full size
        self._has_had_commit = False
        self._forgiven: int | None = None  # the step from which the job has last gone on after a late rank
        self._call = 0  # of an elastic function
        self._is_calling = False

        self._world = 0
        self._store: Any = None
        self._retired: Any = None
        self._arrived: dict[int, Arrival] = {}
        self._lost: dict[int, _Loss] = {}
        self._blamed: dict[int, Deadline] = {}
        self._ending_since = math.inf
        self._is_over = self._has_told_of_waiting = False
        self._last_order: Order | None = None  # for those that arrive after the function has failed

        self._status: int | None = None
        self._patience = Deadline()

    @property
    def has_started(self) -> bool:
        return self._call > 0

    @property
    def is_busy(self) -> bool:
        return self._is_calling and self._ending_since < math.inf

    def read_messages(self, store: Store) -> None:
        for message in protocol.receive(store):
            match message:
                case Arrival():
                    self._note_arrival(store, message)
                case Alarm(world, missing) if world == self._world and self._is_calling:
                    self._end_world()
                    for rank in missing:
                        self._blamed.setdefault(self._members[rank], Deadline(_SECONDS_IF_BLAMED))
                case Due(member, node, origin):
                    self._nodes[member], self._newcomers[member] = node, _Newcomer(origin, time.monotonic())
                case Application():
                    self._admissions.answer(store, message, len(self._members) + len(self._newcomers))

    def note_exit(self, member: int, status: int) -> None:
        self._nodes.pop(member, None)
        self._lose(member, explain_status(status) if status else "has exited", _exit_status.as_in_a_shell(status))

    def judge(self, store: Store, *, is_signalled: bool) -> int | None:
        """Returns the job's exit status, once that is known."""
        self._drop_the_absent(store)
        if self._is_calling:
            self._advance(store, is_signalled)
        elif self._status is None and (failed := [loss for loss in self._lost.values() if loss.status]):
            self._fail("" if is_signalled or self._last_order else f"since {failed[0].text}", failed[0].status)
        running = self._nodes.keys() & self._members
        if self._status is None:
            return None if running or self._is_calling else 0
        # Those that have been told are raising, and their tracebacks are worth a moment.
        return None if running & self._arrived.keys() and not self._patience.expired else self._status

    def _note_arrival(self, store: Store, arrival: Arrival) -> None:
        member = arrival.member
        if member not in self._nodes or member in self._dropped:
            return
        if arrival.call > self._call and member in self._members:
            self._call, self._is_calling, self._last_order = arrival.call, True, None
            self._has_had_commit, self._is_over, self._ending_since = False, False, math.inf
            self._arrived = {each: self._arrived[each] for each in self._arrived.keys() & self._newcomers}
            store.set(protocol.STARTED, "1")
        self._arrived[member] = arrival
        if member in self._newcomers and not (self._is_calling and arrival.call == self._call):
            self._dismiss(store, member, Order("finished", "the job is past its first call of an elastic function"))
        elif self._last_order:
            protocol.give_order(store, member, self._last_order)
        elif member in self._members and arrival.reason != "done":
            self._has_had_commit |= arrival.committed is not None
            self._ending_since = min(self._ending_since, time.monotonic())
            if arrival.error:
                self._end_world()

    def _lose(self, member: int, reason: str, status: int) -> None:
        if self._newcomers.pop(member, None):
            self._arrived.pop(member, None)
        elif member in self._members and member not in self._lost:
            self._arrived.pop(member, None)
            self._lost[member] = _Loss(f"rank {self._members.index(member)} {reason}", status, self._world)
            if status and self._is_calling:
                self._end_world()

    def _end_world(self) -> None:
        """Have the members give up their calls."""
        if not self._is_over:
            self._is_over, self._ending_since = True, time.monotonic()
            for rank in range(len(self._members) if self._store else 0):
                self._store.set(protocol.over_key(rank), "1")

    def _drop_the_absent(self, store: Store) -> None:
        patience = _SECONDS_IF_UNHEARD if self.is_busy else SECONDS_OF_ABSENCE
        unheard = {node for node in {*self._nodes.values()} if self._heartbeats.silence(store, node) > patience}
        # Until a member has come, there is nobody to go on with.
        timeouts = [each.timeout for member, each in self._arrived.items() if member not in self._newcomers]
        timeout = max(timeouts, default=math.inf)
        absent = {*self._members} - self._arrived.keys() - self._lost.keys() if self.is_busy else set()
        is_late = time.monotonic() > self._ending_since + timeout
        for member, node in [*self._nodes.items()]:
            if node in unheard:
                del self._nodes[member]
                self._drop(store, member, "is cut off, and so is its supervisor")
            elif member in absent and (is_late or (member in self._blamed and self._blamed[member].expired)):
                self._drop(store, member, "has not come within the timeout")
            elif is_late and self._is_overdue(member, timeout + _SECONDS_TO_START):
                self._drop(store, member, "has not reached the function")

    def _is_overdue(self, member: int, seconds: float) -> bool:
        is_due = member in self._newcomers and member not in self._arrived
        return is_due and time.monotonic() > self._newcomers[member].due_since + seconds

    def _drop(self, store: Store, member: int, reason: str) -> None:
        self._lose(member, reason, 1)
        self._dropped.append(member)
        store.set(protocol.DROPPED, " ".join(map(str, self._dropped)))

    def _dismiss(self, store: Store, newcomer: int, order: Order) -> None:
        protocol.give_order(store, newcomer, order)
        del self._newcomers[newcomer], self._arrived[newcomer]

    def _advance(self, store: Store, is_signalled: bool) -> None:
        arrivals = [each for member, each in self._arrived.items() if member in self._members]
        if any(each.has_trained for each in arrivals):
            self._unproven.clear()
        errors = [each for each in arrivals if each.error]
        is_unexplained = not (self._lost or self._unproven)
        if self._is_over and time.monotonic() > self._ending_since + _SECONDS_TO_LEAVE:
            self._store = None
        if faults := [each for each in errors if each.reason == "fatal" or (is_unexplained and each.reason == "fault")]:
            self._raise(store, faults[0])
        elif len(arrivals) + len(self._lost) < len(self._members):
            if self._store and not self._is_over and self._arrived.keys() & self._newcomers:
                self._store.set(protocol.WANTED, "1")
        elif all(each.reason == "done" for each in arrivals) and not any(each.status for each in self._lost.values()):
            self._end_call(store, Order("finished", "the job has finished"))
        elif errors and is_unexplained and not self._was_only_late(arrivals):
            self._raise(store, errors[0])
        elif errors and not self._lost and self._unproven:
            self._refuse(store, errors)
        else:
            self._go_on(store, arrivals, is_signalled)

    def _was_only_late(self, arrivals: list[Arrival]) -> bool:
        """A rank that comes just after the timeout is forgiven once for each commit, and a deadlock never."""
        committed = max(each.committed or 0 for each in arrivals)
        return (
            bool(self._blamed)
            and committed != self._forgiven
            and not any("deadlock" in each.error for each in arrivals)
        )

    def _raise(self, store: Store, cause: Arrival) -> None:
        """The job fails if the exception is not caught."""
        text = f"rank {self._members.index(cause.member)} raised {cause.error}"
        say(text if cause.reason == "fatal" else f"{text}. No lost rank has caused that, so it is not retried")
        self._last_order = Order("failed", text)
        self._end_call(store, self._last_order)

    def _refuse(self, store: Store, errors: list[Arrival]) -> None:
        """A world with newcomers has failed before its first commit. If they were not the cause, so will the next."""
        own = [each for each in errors if each.member in self._unproven and each.reason != "error"]
        for member in [each.member for each in own] or [*self._unproven]:
            cause = next((each for each in own if each.member == member), errors[0])
            reason = f"is refused, since it does not fit the job: {cause.error}"
            protocol.give_order(store, member, Order("left out", f"this rank {reason}"))
            self._lose(member, reason, 1)

    def _go_on(self, store: Store, arrivals: list[Arrival], is_signalled: bool) -> None:
        survivors = [member for member in self._members if member not in self._lost]
        joining = [member for member in self._newcomers if member in self._arrived]
        is_whole = len(self._members) >= self._full_size and any(each.has_trained for each in arrivals)
        earlier = [] if is_whole else [each for each in self._losses if each.world < self._world]
        self._losses = [*earlier[:1], *self._lost.values()]
        size = len(survivors) + len(joining)
        commits = [each.committed for each in arrivals if each.committed is not None]
        if is_signalled or not survivors or (self._has_had_commit and not commits):
            lost = "; ".join(loss.text for loss in self._lost.values())
            self._give_up(store, "" if is_signalled else f"since no rank that holds its state is left ({lost})")
        elif size >= self._min_ranks:
            self._form(store, survivors, joining, max(commits, default=0), max(each.step for each in arrivals))
        elif not (len(self._newcomers) > len(joining) or self._nodes.keys() & self._lost.keys()):
            self._give_up(store, f"with {size} of {self._full_size} ranks left and --min-ranks {self._min_ranks}")
        elif self._newcomers and not self._has_told_of_waiting:
            self._has_told_of_waiting = True
            say(f"the job has {size} of the {self._min_ranks} ranks that it needs, and waits for more")

    def _form(self, store: Store, survivors: list[int], joining: list[int], committed: int, reached: int) -> None:
        events = [loss.text for loss in self._lost.values()]
        if self._blamed and not events:
            events.append(f"{name_ranks(sorted(map(self._members.index, self._blamed)))} came late")
            self._forgiven = committed
        events += [
            f"{self._newcomers.pop(each).origin} joins as rank {n}" for n, each in enumerate(joining, len(survivors))
        ]
        self._members, self._unproven = survivors + joining, self._unproven.intersection(survivors).union(joining)
        if events:
            size, lost = len(self._members), max(reached - committed, 0)
            change = f"{'; '.join(events)}. Going on with {size} rank{'s' * (size > 1)}"
            change += f"{f' from step {committed}' if committed else ''}, {lost} step{'s' * (lost != 1)} lost"
            self._changes.append(f"{time.strftime('%H:%M:%S')} {change}")
            say(change)
        self._end_world()
        self._retired, self._store = self._store, self._serve()  # the members still have to leave the old one
        self._world += 1
        for rank, member in enumerate(self._members):
            order = Order("world", "", self._world, self._store.port, rank, len(self._members), [*self._changes])
            protocol.give_order(store, member, order)
        self._arrived, self._lost, self._blamed = {}, {}, {}
        self._ending_since, self._is_over, self._has_told_of_waiting = math.inf, False, False

    def _give_up(self, store: Store, why: str) -> None:
        first = min(self._losses, key=lambda loss: not loss.status, default=None)
        why += f". The first cause: {first.text}" if why and first else ""
        self._fail(why, (first and first.status) or 1)
        self._last_order = Order("failed", f"the job has failed, {why}" if why else "the job has been told to end")
        self._end_call(store, self._last_order)

    def _fail(self, why: str, status: int) -> None:
        if why:
            say(f"the job has failed, {why}")
        self._status, self._patience = status, Deadline(_SECONDS_TO_RAISE)

    def _end_call(self, store: Store, order: Order) -> None:
        self._is_calling = False
        for member in [*self._arrived]:
            if member in self._newcomers:
                self._dismiss(store, member, order)
            else:
                protocol.give_order(store, member, order)
        if order.kind == "finished":
            self._arrived.clear()
