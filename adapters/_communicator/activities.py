"""This rank's calls in progress, as it describes them to others."""

import threading
import time
from collections.abc import Sequence

from .._membership.records import Activity
from .call import Call
from .communicator import Communicator

# The ranks of a deadlock time out at about the same time. So that the later ones still see the whole cycle,
# a call that has timed out is reported for this much longer.
_SECONDS_REPORTED = 1.0


def activity(communicator: Communicator, call: Call) -> Activity:
    return _activity(communicator, call, [call, *communicator.calls()])


def activities(communicator: Communicator) -> list[Activity]:
    """The running call of each sequence."""
    calls = communicator.calls()
    running = {call.sequence: call for call in calls if call.state == "running"}
    if (timed_out := communicator.timed_out) and time.monotonic() - timed_out.ended < _SECONDS_REPORTED:
        running[timed_out.sequence] = timed_out
    by_sequence = {sequence: [call] for sequence, call in running.items()}
    for call in calls:
        by_sequence.get(call.sequence, []).append(call)
    return [_activity(communicator, call, by_sequence[call.sequence]) for call in running.values()]


def _activity(communicator: Communicator, call: Call, others: Sequence[Call]) -> Activity:
    """A thread that waits for a later call of the same sequence waits for this one too."""
    now, alike = time.monotonic(), [each for each in others if each.sequence == call.sequence]
    is_awaited = communicator.shared.recorder.statistics.is_awaited
    since = min((each.awaited for each in alike if is_awaited(each)), default=now)
    return Activity(
        title=call.title,
        site=str(call.site),
        communicator=communicator.name,
        sequence=call.sequence,
        members=list(call.group.id.members),
        number=call.number,
        age=now - call.began,
        waited=now - max(since, call.began),
        blocks=any(each.waiter == threading.main_thread().ident for each in alike),
        has_met=bool(call.met if call.is_numbered else call.generation),
    )
