"""Agreeing on the members of a group that go on, and replacing the broken communicators among them."""

import time
from collections.abc import Mapping
from functools import partial

from .._errors import ExcludedError, GroupBrokenError, NotInitializedError, log, name_ranks, show_group
from .._membership.agreement import CheckIn, Decision, RollCall
from .._membership.records import Activity, Failure, write_off
from .._membership.store import Store, StoreLostError
from .._transport.backend import Members
from .._waiting import Deadline, polled
from .communicator import Communicator
from .ranks import CommunicatorId
from .registry import Communicators
from .watchdog import next_pause

_SECONDS_FOR_A_SLOW_STORE = 2.0  # beyond the deadline
_SECONDS_FOR_CALLS_TO_END = 3.0
_SECONDS_FOR_NATIVE_CALLS = 1.0  # a member's report does not show whether its call on `native` waits for this rank


class Recovery:
    def __init__(self, communicators: Communicators, members: Members, timeout: float) -> None:
        self._communicators = communicators
        self._broken = broken = self._what_remains_of(members)
        self._control = broken.shared.control
        self._title = f"recover on {show_group(broken.members)}"
        self._started, self._deadline = time.monotonic(), Deadline(timeout)
        known = communicators.current()
        check_in = CheckIn(
            broken_pairs=[each.id for each in known if each.is_pair and each.failure],
            busy_groups=[each.members for each in known if not each.id.context and each.calls()],
        )
        self._roll_call = RollCall(
            broken.name, broken.members, self._control.rank, check_in, self._is_broken, self._deadline
        )

    def run(self) -> Members:
        """Returns the survivors, whose communicator is not connected if it has been replaced."""
        try:
            decision = self._decide()
        finally:
            self._roll_call.is_abandoned = True
        broken, survivors = self._broken, decision.survivors
        if self._control.rank not in survivors:
            self._break(broken, f"{name_ranks(survivors)} went on without it")
            raise ExcludedError(
                f"{self._title}: rank {self._control.rank} came too late, and {name_ranks(survivors)} went on without "
                "it. End this process, or give recover a longer timeout."
            )
        if dropped := {*broken.members} - {*survivors}:
            log.info("%s: %s went on without %s", self._title, name_ranks(survivors), name_ranks(sorted(dropped)))
            is_job = broken is self._what_remains_of(tuple(range(self._control.backend.size)))
            self._control.client.attempt(partial(write_off, dropped=dropped, late=decision.late, from_whole_job=is_job))
        open = self._communicators.open
        replaced = [open(CommunicatorId(*pair), is_pair=True) for pair in decision.pairs]
        replaced += [open(CommunicatorId(survivors), is_pair=False)] if decision.replaces_group else []
        retired = {broken, *replaced}
        for each in retired:
            self._break(each, f"{self._title} has replaced it")
        self._communicators.replace(replaced, decision.epoch)
        if dropped:
            broken.survivors = survivors
        for each in retired:
            _disconnect(each)
        return survivors

    def _what_remains_of(self, members: Members) -> Communicator:
        """If the group has shrunk before, that is the communicator of those that went on."""
        found = self._communicators.open(CommunicatorId(members), is_pair=False)
        return self._what_remains_of(found.survivors) if found.survivors else found

    def _decide(self) -> Decision:
        is_decided = self._control.client.until(self._roll_call.advance)
        asked: list[int] = []
        overdue = 0.0  # not read from the clock, since this rank may itself have been stopped
        self._find_gone()
        try:
            while not is_decided(pause := next_pause(time.monotonic() - self._started)):
                if self._broken.shared.is_closed:
                    raise NotInitializedError("rankgroup is shutting down.")
                if (overdue := overdue + pause * self._deadline.expired) > _SECONDS_FOR_A_SLOW_STORE:
                    raise self._unreachable("the job's store does not answer")
                self._find_gone()
                asked = self._release_waiting_members(asked)
        except StoreLostError as error:
            raise self._unreachable(self._control.status.lost_message) from error
        assert self._roll_call.decision is not None
        return self._roll_call.decision

    def _find_gone(self) -> None:
        status, members = self._control.status, self._broken.members
        status.notice_exits(members)
        departures = status.departures(members)
        failed = {rank for rank in departures.keys() - self._roll_call.gone if departures[rank]["failure"]}
        self._roll_call.gone = frozenset(departures)
        # In the program's own calls on Gloo, only a dead rank's neighbours notice. The other members wait for those.
        for each in self._communicators.current():
            if each.connection and failed.intersection(each.members):
                each.connection.native.abort(has_lost_a_member=True)

    def _release_waiting_members(self, asked: list[int]) -> list[int]:
        """Break the calls in which absent members wait for this rank, or neither would get on. Returns whom it asks."""
        absent, begun = [*self._roll_call.absent], self._communicators.report()["begun"]
        reports = self._control.agent.read_and_ask(asked, absent)
        # After the decision, a report could be about a call on the survivors' new communicator.
        if self._control.client.attempt(self._roll_call.is_open):
            failure = self._failure(f"rank {self._control.rank} has called {self._title}")
            for call in (call for report in reports for call in report["calls"] if self._waits_for_me(call, begun)):
                self._control.status.post_failure(call["communicator"], None, failure)
        if self._broken.connection and time.monotonic() - self._started > _SECONDS_FOR_NATIVE_CALLS:
            self._broken.connection.native.abort(has_lost_a_member=False)
        return absent

    def _waits_for_me(self, call: Activity, begun: Mapping[str, int]) -> bool:
        is_unanswered = not call["has_met"] and begun.get(call["sequence"], 0) < call["number"]
        is_in_the_way = call["blocks"] or call["sequence"] == self._broken.name
        return self._control.rank in call["members"] and is_unanswered and is_in_the_way

    def _is_broken(self, store: Store, members: Members) -> bool:
        return store.check([f"{self._communicators.name_of(CommunicatorId(members))}/failure"])

    def _break(self, communicator: Communicator, reason: str) -> None:
        failure = communicator.failure or self._failure(reason)
        status = self._control.status
        communicator.mark_broken(status.post_failure(communicator.name, communicator.generation, failure))

    def _failure(self, reason: str) -> Failure:
        return Failure(kind="error", number=0, ranks=[self._control.rank], message=f"{reason}.", waiting=[])

    def _unreachable(self, reason: str) -> GroupBrokenError:
        message = f"{self._title} failed: {reason}, and only the store can decide who goes on."
        if self._control.status.host == 0:
            message += " To outlive rank 0, start the job with `rankgroup run --min-ranks`."
        return GroupBrokenError(message)


def _disconnect(broken: Communicator) -> None:
    """If a call does not end, its connection stays until shutdown."""
    if polled(lambda: broken.is_idle)(_SECONDS_FOR_CALLS_TO_END):
        broken.disconnect()
