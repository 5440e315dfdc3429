"""Finding the sender for torch.distributed's `recv` without a source.

A send waits silently for its recv, so that ordinary messages pay nothing for this. The receiver asks the peers how many
sends they have begun, as a timeout's diagnosis does, and compares that with its own number of receives.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._errors import PeerFailedError, PeerTimeoutError
from .._waiting import polled
from .communicator import Communicator, SharedState
from .ranks import CommunicatorId


class Source(NamedTuple):
    rank: int
    pair: CommunicatorId
    sequence: str


def find_sender(
    shared: SharedState,
    lookup: Callable[[CommunicatorId], Communicator | None],
    sources: Sequence[Source],
    tag: int,
    timeout: float,
) -> int:
    """Wait until a rank is in a send that no recv answers yet. Of several, return the one that was served least."""
    ranks, waiting = [source.rank for source in sources], list[tuple[int, int]]()

    def look() -> bool:
        gone, reports = shared.control.status.departures(ranks), shared.control.agent.collect_reports(ranks)
        for rank, pair, sequence in sources:
            report = reports[rank]
            sends = gone[rank]["finished"] if rank in gone else report["begun"] if report else {}
            if sends.get(sequence, 0) > (receives := _count_calls(lookup(pair), sequence)):
                waiting.append((receives, rank))
        if not waiting and (len(gone) == len(ranks) or shared.is_closed):
            raise PeerFailedError("recv from any source failed: no rank is left to send it.", ranks=gone)
        return bool(waiting)

    if not polled(look, longest_sleep=0.25)(timeout):
        raise PeerTimeoutError(
            f"recv from any source timed out after {timeout:g} s: no rank has sent with tag {tag}. "
            "Give each recv a send with the same tag, or raise the timeout.",
            missing=ranks,
        )
    return min(waiting)[1]


def _count_calls(communicator: Communicator | None, sequence: str) -> int:
    """A call that begins meanwhile counts twice, which only makes the caller look again."""
    if communicator is None:
        return 0
    queued = sum(call.sequence == sequence and not call.number for call in communicator.calls())
    return queued + communicator.begun.get(sequence, 0)
