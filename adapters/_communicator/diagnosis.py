"""Finding out why a call cannot go on, and describing that as a `Failure`."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._errors import name_ranks, summarize
from .._membership.records import Departure, Failure
from .._membership.store import StoreLostError
from .._transport.interface import PeerGoneError
from . import wait_graph
from .activities import activity
from .call import Call
from .communicator import Communicator


class Advice(NamedTuple):
    absence: str
    deadlock: str
    aftermath: str


FOR_GROUPS = Advice(
    "Have every member make the same calls in the same order, or raise the timeout.",
    "Have these ranks make those calls in the same order.",
    "The group is now broken, until its members call Group.recover().",
)
_FOR_OTHER_APIS = FOR_GROUPS._replace(aftermath="The group is now broken, and has to be created again.")
FOR_PAIRS = Advice(
    "Give each send a recv with the same tag, or raise the timeout.",
    "A send waits for its recv, so reorder these calls, or use send_recv or async_op.",
    "This pair of ranks is now broken, until both call recover() on a Group that holds them.",
)


def advice_for(communicator: Communicator) -> Advice:
    return FOR_PAIRS if communicator.is_pair else _FOR_OTHER_APIS if communicator.id.context else FOR_GROUPS


def never_comes(departure: Departure, communicator: Communicator, call: Call) -> bool:
    """Whether a rank that has left will not take part in the call, not even through its pending calls."""
    if communicator.connection is None:
        return communicator.name not in departure["finished"]
    return departure["finished"].get(call.sequence, 0) < call.number


class Diagnosis:
    def __init__(
        self, communicator: Communicator, call: Call, non_members: Sequence[int], peers_may_leave: bool
    ) -> None:
        self._communicator, self._call = communicator, call
        self._non_members, self._peers_may_leave = non_members, peers_may_leave
        self._control = communicator.shared.control
        self._members = communicator.members

    def blame(self, ranks: Sequence[int], reason: str) -> Failure:
        message = f"{self._call.title} failed: {reason}."
        return Failure(kind="error", number=self._call.number, ranks=list(ranks), message=message, waiting=[])

    def departure(self) -> Failure | None:
        """A failure if a rank that this call needs has left the job."""
        status = self._control.status
        if self._communicator.connection is None:  # otherwise the transport notices, if the rank is still needed
            status.notice_exits(self._members)
        gone = {
            rank: departure
            for rank, departure in status.departures([*self._members, *self._non_members]).items()
            if never_comes(departure, self._communicator, self._call)
            and (departure["failure"] or (rank in self._members and not self._peers_may_leave))
        }
        if gone:
            return self.blame(list(gone), explain_departures(gone))
        return self._store_lost() if self._control.client.lost and status.host in self._members else None

    def backend_error(self, cause: Exception) -> Failure:
        status = self._control.status
        if failure := self.departure():
            return failure
        if isinstance(cause, StoreLostError):
            return self._store_lost()
        if (first := status.first_to_fail()) is not None:
            return self.blame([first], explain_departures(status.departures([first])))
        if isinstance(cause, PeerGoneError):
            return self.blame([cause.rank], f"contact with rank {cause.rank} is lost: its process has ended")
        backend, me = self._communicator.creator.backend, self._control.rank
        needed = range(backend.size) if backend.creates_on_all_ranks else self._members
        raised = f"{backend.name} raised {summarize(cause)}"

        def has_one_ended() -> bool:
            status.notice_exits(self._members)
            return self.departure() is not None

        reports = self._control.agent.collect_reports(needed, unless=has_one_ended)
        if failure := self.departure():
            return failure
        if self._control.client.lost:
            return self._store_lost()
        if silent := sorted(rank for rank, report in reports.items() if not report):
            return self.blame(silent, f"contact with {name_ranks(silent)} is lost, and {raised}")
        return self.blame([me], f"on rank {me}, {raised}")

    def timeout(self, expired: Call) -> Failure:
        """`expired` is the call whose deadline has passed: this one, or one that is queued behind it."""
        communicator, call, control = self._communicator, self._call, self._control
        communicator.timed_out, awaited = call, [*self._members, *self._non_members]
        reports = wait_graph.collect(control.agent, awaited)
        overdue = time.monotonic() - expired.deadline
        missing = wait_graph.missing_from(activity(communicator, call), reports, overdue)
        missing = [rank for rank in missing if rank != control.rank] or [r for r in self._non_members if not reports[r]]
        waiting = [each["sequence"] for rank in missing if (report := reports[rank]) for each in report["calls"]]
        waiting = [sequence for sequence in waiting if sequence != call.sequence]
        advice, host = advice_for(communicator).absence, control.status.host

        if len(self._members) == 1 and communicator.is_pair:
            missing, waiting, reason = [control.rank], [call.sequence], "this rank has not sent it"
        elif control.client.is_stalled and host is not None:
            missing = [host] if host in awaited else missing
            reason = f"rank {host} does not answer, and it hosts the store, so no other rank can be asked"
        elif control.client.is_stalled:
            reason = "the store does not answer, so no other rank can be asked"
        elif missing:
            reason = wait_graph.explain_absence(missing, reports, control.status.silence_message)
            if cycle := wait_graph.find_deadlock(control.rank, reports):
                advice = f"{wait_graph.explain_deadlock(cycle)}\n{advice_for(communicator).deadlock}"
        elif earlier := communicator.shared.launching_before(call):
            reason = f"rank {control.rank} may use the GPU only after {earlier.title}, at {earlier.site}, has run"
            advice = "With GPU tensors, have all ranks make their calls in the same order, on different groups too."
        else:
            reason, advice = "every member has arrived, but the data is still on its way", "Raise the timeout."
        message = f"{call.title} timed out after {expired.timeout:g} s: {reason}. {advice}"
        return Failure(kind="timeout", number=call.number, ranks=missing, message=message, waiting=waiting)

    def _store_lost(self) -> Failure:
        status = self._control.status
        return self.blame(status.ended(self._members) if status.host is None else [status.host], status.lost_message)


def explain_departures(departures: Mapping[int, Departure]) -> str:
    def explain(departure: Departure) -> str:
        if departure["failure"]:
            return departure["failure"]
        return f"has shut down, while handling {departure['handling']}" if departure["handling"] else "has shut down"

    return "; ".join(f"rank {rank} {explain(departure)}" for rank, departure in departures.items())
