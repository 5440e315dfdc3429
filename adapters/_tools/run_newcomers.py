"""Starting the ranks that come to a running job: those of `--join`, and those that replace lost ones."""

import json
import os
import signal
from collections.abc import Sequence
from typing import NamedTuple

from .. import _network
from .._membership import elastic_protocol as protocol
from .._membership.elastic_protocol import Due, Member
from .._membership.store import Store, StoreClient, peek
from .._waiting import Deadline
from . import run_variables
from .run_notes import VARIABLE, say
from .supervisor import Supervisor, explain_status

_LONGEST_DELAY = 30.0
_SECONDS_FOR_THE_STORE = 10.0


class Slot(NamedTuple):
    """A place on this host. A replacement takes that of the lost rank, and with it its GPU."""

    local_rank: int
    expected: tuple[int, int]  # see `Member`
    restarts: int = 0
    failures: int = 0  # in a row, without a commit between them


class Newcomers:
    def __init__(self, supervisor: Supervisor, command: Sequence[str], own: Member, replacements: int) -> None:
        """`own` is this supervisor's first member."""
        self._supervisor, self._command, self._own = supervisor, command, own
        self.slots: dict[int, Slot] = {}  # by member
        self._replacements = replacements  # how many more may be started
        self.has_started = False  # whether the program has reached its elastic function
        self.due: dict[int, Deadline] = {}  # by member, when to start it

    def identity(self, member: int, *, is_new: bool) -> dict[str, str]:
        slot = self.slots[member]
        own = self._own._replace(number=member, local_rank=slot.local_rank, expected=slot.expected if is_new else None)
        return {protocol.MEMBER: json.dumps(own)}

    def replace(self, client: StoreClient, member: int, status: int, *, is_ending: bool) -> None:
        """Call it before the exit is reported, or the leader might give up for want of ranks."""

        def announce(store: Store) -> tuple[int, bool] | None:
            has_committed, has_left = map(store.delete_key, (protocol.committed_key(member), protocol.left_key(member)))
            if is_ending or not (self._replacements and (status or has_left)):
                return None
            (successor,) = protocol.new_members(store, 1)
            protocol.send(store, Due(successor, self._own.number, "a replacement"))
            return successor, has_committed

        slot = self.slots.pop(member)
        if made := client.attempt(announce, _SECONDS_FOR_THE_STORE if self._replacements else None):
            successor, has_committed = made
            failures = 1 if has_committed else slot.failures + 1
            delay = min(2.0 ** (failures - 2), _LONGEST_DELAY) if failures > 1 else 0.0
            if delay:
                ending = explain_status(status) if status else "has exited"
                say(f"a replacement {ending} before its first commit. The next starts in {delay:g} s")
            self._replacements -= 1
            self.slots[successor] = slot._replace(restarts=slot.restarts + 1, failures=min(failures, 10))
            self.due[successor] = Deadline(delay)

    def poll(self, client: StoreClient) -> None:
        """Start those that are due, and end the ranks that the job has left behind."""
        self.has_started, dropped = client.attempt(_read_news) or (self.has_started, [])
        for member in dropped:
            self._supervisor.send_to(member, signal.SIGKILL)
        # Only an elastic function takes them in. Any other program would run a second time, alone.
        for member in [member for member, delay in self.due.items() if self.has_started and delay.expired]:
            del self.due[member]
            self._start(member)

    def _start(self, member: int) -> None:
        """Until it reaches the elastic function it is a job of one, so that calls before that cannot hang."""
        slot = self.slots[member]
        with _network.listen(_network.LOOPBACK) as probe:
            alone = run_variables.for_one_host(1, probe.getsockname()[1])[0]
        alone |= {"LOCAL_RANK": str(slot.local_rank), "TORCHELASTIC_RESTART_COUNT": str(slot.restarts)}
        alone[VARIABLE] = ""  # it is not the command's only rank, so it must not say that rankgroup has gone unused
        variables = {**os.environ, **alone, **self.identity(member, is_new=True)}
        self._supervisor.start(member, self._command, variables)


def _read_news(store: Store) -> tuple[bool, list[int]]:
    return store.check([protocol.STARTED]), [*map(int, (peek(store, protocol.DROPPED) or "").split())]
