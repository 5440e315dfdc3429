"""Finding the sender for torch.distributed's `recv` without a source.

A send sends nothing before its recv has asked for it. In shared memory it leaves a mark meanwhile, which the receiver
sees at once. Other peers are asked how many sends they have begun, as in a timeout's diagnosis.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._errors import PeerFailedError, PeerTimeoutError
from .._transport.link import Link
from .._waiting import polled
from .communicator import Communicator, SharedState
from .matching import PeerMatcher
from .ranks import CommunicatorId

_SPIN = 0.001
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.25  # between two rounds of questions
_PAUSE_WHILE_BUSY = 0.05  # so that those that have to be asked still get their turn


class Source(NamedTuple):
    rank: int
    pair: CommunicatorId
    sequence: str


class Senders:
    """The ranks that may send to this one with some tag. One thread at a time uses it."""

    def __init__(
        self,
        shared: SharedState,
        lookup: Callable[[CommunicatorId], Communicator | None],
        sources: Sequence[Source],
        tag: int,
    ) -> None:
        self._shared, self._lookup, self._sources, self._tag = shared, lookup, sources, tag
        self._sends = dict.fromkeys([source.sequence for source in sources], 0)  # as far as the senders have told
        self._asked: list[int] = []
        self._asked_at = time.monotonic()

    def waiting(self) -> int | None:
        """A rank that is known to be in a send that no recv answers yet. Of several, the one that was served least."""
        if time.monotonic() > self._asked_at + _PAUSE_WHILE_BUSY:
            self._ask()
        return self._known_sender()

    def find(self, timeout: float, counts_from: Callable[[], float]) -> int:
        """Wait until there is such a rank. `counts_from` gives the time at which the program began to wait."""
        started, found = time.monotonic(), list[int]()
        ranks = [source.rank for source in self._sources]

        def look() -> bool:
            now, are_gone = time.monotonic(), False
            if now > self._asked_at + min(_SHORTEST_PAUSE + (now - started) / 8, _LONGEST_PAUSE):
                are_gone = self._ask()
            if (sender := self._known_sender()) is not None:
                found.append(sender)
            elif are_gone or self._shared.is_closed:
                raise PeerFailedError("recv from any source failed: no rank is left to send it.", ranks=ranks)
            return bool(found) or now > counts_from() + timeout

        polled(look, spin=_SPIN)(math.inf)
        if not found:
            raise PeerTimeoutError(
                f"recv from any source timed out after {timeout:g} s: no rank has sent with tag {self._tag}. "
                "Give each recv a send with the same tag, or raise the timeout.",
                missing=ranks,
            )
        return found[0]

    def _known_sender(self) -> int | None:
        waiting = []
        for rank, pair, sequence in self._sources:
            communicator, receives, is_marked = self._lookup(pair), 0, False
            if communicator:
                # A recv that begins meanwhile counts twice, which only makes the caller look again.
                pending = [call for call in communicator.calls() if call.sequence == sequence]
                receives = sum(not call.number for call in pending) + communicator.begun.get(sequence, 0)
                link = None if pending else _link_with_marks(communicator)
                is_marked = bool(link and link.is_marked(self._tag))  # last: an answered send has removed its mark
            if is_marked or self._sends[sequence] > receives:
                waiting.append((receives, rank))
        return min(waiting)[1] if waiting else None

    def _ask(self) -> bool:
        """Read the answers to the previous questions, and ask again. Returns whether all senders have left the job."""
        control = self._shared.control
        gone = control.status.departures(source.rank for source in self._sources)
        unseen = [r for r, pair, _ in self._sources if r not in gone and not _link_with_marks(self._lookup(pair))]
        reports = control.agent.read_and_ask(self._asked, unseen)
        self._asked, self._asked_at = unseen, time.monotonic()
        for counts in [*(each["finished"] for each in gone.values()), *(each["begun"] for each in reports)]:
            for sequence in self._sends.keys() & counts.keys():
                self._sends[sequence] = max(self._sends[sequence], counts[sequence])
        return len(gone) == len(self._sources)


def _link_with_marks(communicator: Communicator | None) -> Link | None:
    matcher = communicator.matcher if communicator else None
    return matcher.link if isinstance(matcher, PeerMatcher) and matcher.link.has_marks else None
