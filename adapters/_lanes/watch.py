"""Every wait of a call, and the decision to give up."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future

from .._base.errors import Error, GroupBrokenError, PeerFailedError, PeerTimeoutError, summarize
from .._base.waiting import Ready
from .._control.control import Control
from .._control.notices import Verdict
from .inquest import Inquest, advice_for
from .lane import Call, Lane
from .recorder import failure_folder

# A wait that ends within the first pause never touches the store.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 0.5


class Watch:
    """Belongs to the call whose turn it is. Whatever it raises has broken the bond, for every member."""

    helpers: Sequence[int] = ()  # non-members that the current wait depends on
    peers_may_leave = False  # they are past the point where this call needs them

    def __init__(self, control: Control, lane: Lane, call: Call, failure: Future[str]) -> None:
        self.control = control
        self.lane = lane
        self.bond = lane.bond
        self.call = call
        self._own_failure = failure

    def wait(self, ready: Ready) -> None:
        pause = min(_FIRST_PAUSE, self.call.deadline.seconds)
        while not ready(pause):
            if self._own_failure.done():
                raise self._break(
                    self._inquest.failure([self._rank], f"rank {self._rank} {self._own_failure.result()}")
                )
            self.control.agent.answer_if_asked()
            if verdict := self._posted_verdict():
                raise self._break(verdict)
            if verdict := self._inquest.desertion():
                if ready(0):
                    return
                raise self._end_stream(verdict) if self.bond.is_pair and self.bond.channel else self._break(verdict)
            # Calls queued behind this one have deadlines too.
            urgent = min(self.lane.calls.copy(), key=lambda call: call.deadline.at)
            if urgent.deadline.expired:
                raise self._break(self._inquest.timeout(urgent))
            pause = min(pause * 2, _LONGEST_PAUSE, urgent.deadline.remaining)

    def heed_verdict(self) -> None:
        """Raise if another lane has broken the bond while this call waited."""
        if self.bond.verdict:
            raise self.error(self.bond.verdict, was_waiting=True)

    def __enter__(self) -> None:
        """Around calls into the backend or the store: what they raise means that somebody has gone."""

    def __exit__(self, kind: object, cause: BaseException | None, trace: object) -> None:
        if isinstance(cause, Exception) and not isinstance(cause, Error):
            raise self._break(self._posted_verdict() or self._inquest.breakdown(cause)) from cause

    def give_up(self, reason: BaseException) -> None:
        """This rank cannot go on with the call, so the peers must not wait for it."""
        if self.lane.verdict is None and (len(self.bond.members) > 1 or self.bond.is_pair):
            self._break(self._inquest.failure([self._rank], f"rank {self._rank} raised {summarize(reason)}"))

    def error(self, verdict: Verdict, *, was_waiting: bool = False) -> Error:
        """What a verdict means for this call."""
        stream, story = self.call.stream, f"{verdict['message']} {advice_for(self.bond).aftermath}"
        # Whichever of a pair's calls broke it, those that were waiting fare alike.
        ours = was_waiting if stream else verdict["number"] == self.call.number
        if verdict["kind"] == "failure" and ours:
            return PeerFailedError(story, ranks=verdict["ranks"])
        late = self._rank in verdict["ranks"] and self.lane.name not in verdict["waiting"]
        if verdict["kind"] == "timeout" and not late and (ours or self.call.deadline.expired):
            return PeerTimeoutError(story, missing=[stream.peer] if stream and verdict["ranks"] else verdict["ranks"])
        return GroupBrokenError(f"{self.call.name} {self.call.whom} cannot run, because {story}")

    @property
    def _inquest(self) -> Inquest:
        return Inquest(self.control, self.lane, self.call, self.helpers, self.peers_may_leave)

    @property
    def _rank(self) -> int:
        return self.control.backend.rank

    @property
    def _key(self) -> str | None:
        """Where the verdict is posted. In a store with a past, only a making's own key can be trusted."""
        if self.control.board.fresh:
            return self.bond.name
        return self.bond.blueprint.key if self.bond.blueprint else None

    def _posted_verdict(self) -> Verdict | None:
        return self.bond.verdict or (self.control.board.verdict(self._key) if self._key else None)

    def _break(self, verdict: Verdict) -> Error:
        if failure_folder() and self._posted_verdict() is None:
            self.control.agent.request_traces(self.control.backend.size)
        self.bond.verdict = self.control.board.declare(self._key, verdict) if self._key else verdict
        return self.error(self.bond.verdict, was_waiting=True)

    def _end_stream(self, verdict: Verdict) -> Error:
        """The pair stays whole, so that what the peer sent under other tags is still delivered."""
        self.lane.dead_end = self.control.board.declare(self.lane.name, verdict)
        return PeerFailedError(verdict["message"], ranks=verdict["ranks"])
