"""Every wait of a call goes through its watchdog, which decides when to give up."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from operator import attrgetter

import msgspec

from .. import _exit_status
from .._errors import Error, GroupBrokenError, PeerFailedError, PeerTimeoutError, summarize
from .._membership.records import Failure
from .._signals import reraise_if_from_handler
from .._waiting import Ready, polled
from . import stalls
from .activities import activity
from .call import Call
from .communicator import Communicator
from .diagnosis import Diagnosis, advice_for
from .recorder import failure_folder

# A wait that ends within the first pause never touches the store.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 0.5

InspectWait = Callable[[Call, "Watchdog"], None]
"""An operation's own check, made now and then during a long wait. It may raise."""


def next_pause(waited: float) -> float:
    """How long to wait before the next look at the store."""
    return min(_FIRST_PAUSE + waited, _LONGEST_PAUSE)


class _Translation(msgspec.Struct):
    """Not a generator, which would take longer than a message through shared memory."""

    watchdog: Watchdog

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self.watchdog.translate(error)


class Watchdog(msgspec.Struct, eq=False):
    """Before it raises, it breaks the communicator (or closes one tag of a pair) and tells the other members."""

    _communicator: Communicator
    _call: Call
    _inspect_wait: InspectWait | None = None
    non_members: Sequence[int] = ()  # non-members that the current wait depends on
    peers_may_leave: bool = False  # True once a member's clean shutdown no longer fails the call

    def wait(self, ready: Ready) -> None:
        """Return once `ready` is true. Raise if the deadline passes, or if a member fails or leaves."""
        timeout, waited = self._call.timeout, 0.0
        pause = _FIRST_PAUSE if timeout > _FIRST_PAUSE else timeout
        while not ready(pause):
            waited += pause
            if (deadline := self.check(ready)) is None:
                return
            pause = max(min(next_pause(waited), deadline - time.monotonic()), 0.0)

    def check(self, ready: Ready | None = None) -> float | None:
        """Raise if a deadline has passed or a rank has failed or left. Otherwise return the queue's next deadline.

        If a peer has left but `ready` is true by now, return None. A `Ready` must not be called again after that.
        """
        communicator = self._communicator
        self._check_own_rank()
        if failure := self._posted_failure():
            raise self.fail_with(failure)
        if failure := self._diagnosis(self._call).departure():
            if ready and ready(0):  # the peer finished its part before it left
                return None
            raise self._close_sequence(failure) if communicator.matcher else self.fail_with(failure)
        if self._inspect_wait:
            self._inspect_wait(self._call, self)
        calls = communicator.queues[self._call.envelope and self._call.envelope.direction].calls() or [self._call]
        urgent = min(calls, key=attrgetter("deadline"))
        if urgent.deadline <= time.monotonic():
            # The call to explain is the one that holds `urgent` up, which may be `urgent` itself.
            stuck = next((call for call in calls if call.sequence == urgent.sequence and call.number), self._call)
            raise self.fail_with(self._diagnosis(stuck).timeout(urgent))
        if not self._inspect_wait and urgent.deadline > time.monotonic() + stalls.SECONDS_TO_WARN:
            self._warn_of_stall(calls)
        return urgent.deadline

    def check_launch(self) -> None:
        """Raise if the call's transfer on the GPU cannot end. The failure of a later call does not stop it."""
        self._check_own_rank()
        diagnosis, posted = self._diagnosis(self._call), self._posted_failure()
        if failure := posted if posted and posted["number"] <= self._call.number else diagnosis.departure():
            raise self.fail_with(failure)
        if self._call.deadline <= time.monotonic():
            raise self.fail_with(diagnosis.timeout(self._call))

    def end_process(self, error: Exception) -> None:
        """For a transfer on the GPU that has failed after its call returned."""
        call, communicator = self._call, self._communicator
        if give_up := communicator.shared.give_up:
            give_up(error.missing if isinstance(error, PeerTimeoutError) else ())
            return
        with contextlib.suppress(Exception):  # nothing may prevent the exit, such as a closed stderr
            communicator.end(call, error)
            sys.stderr.write(
                f"rankgroup: rank {communicator.shared.control.rank} exits, because the GPU transfer of {call.name}, "
                f"at {call.site}, has failed after the call returned: {error}\n"
            )
            communicator.shared.recorder.dump_on_failure()
        _exit_status.at_once(1)

    def wait_to_launch(self) -> None:
        """Return once every earlier call that may launch on the GPU has ended, on whichever group."""
        if self._communicator.shared.launching_before(self._call):
            self.wait(polled(lambda: not self._communicator.shared.launching_before(self._call)))

    def translating_errors(self) -> _Translation:
        """For calls into the backend or the store; see `translate`."""
        return _Translation(self)

    def translate(self, cause: Exception) -> None:
        """Raise our error in place of one from the backend or the store, which means that a rank has gone."""
        if not isinstance(cause, Error):
            reraise_if_from_handler(cause)
            raise self.fail_with(self._posted_failure() or self._diagnosis(self._call).backend_error(cause)) from cause

    def give_up(self, reason: BaseException) -> None:
        """This rank cannot go on with the call, so the peers must not wait for it."""
        communicator, me = self._communicator, self._communicator.shared.control.rank
        if communicator.failure_of(self._call) is None and (len(communicator.members) > 1 or communicator.is_pair):
            self.fail_because([me], f"rank {me} raised {summarize(reason)}")

    def fail_because(self, ranks: Sequence[int], reason: str) -> Error:
        """Break the communicator, and return the error to raise."""
        return self.fail_with(self._diagnosis(self._call).blame(ranks, reason))

    def fail_with(self, failure: Failure) -> Error:
        """Break the communicator for all members, and return the error to raise."""
        communicator, control = self._communicator, self._communicator.shared.control
        if failure_folder() and self._posted_failure() is None:
            control.agent.request_traces(control.backend.size)
        failure = control.status.post_failure(communicator.name, communicator.generation, failure)
        communicator.mark_broken(failure)
        return self.error_for(failure)

    def withdraw(self, reason: str) -> Error:
        """Break the communicator on this rank only, since a peer may still be finishing its previous call."""
        failure = self._diagnosis(self._call).blame([self._communicator.shared.control.rank], reason)
        self._communicator.mark_broken(failure)
        return self.error_for(failure)

    def error_for(self, failure: Failure) -> Error:
        """The error that this call raises on a communicator with that failure."""
        call, communicator = self._call, self._communicator
        message = f"{failure['message']} {advice_for(communicator).aftermath}"
        # A pair's calls are numbered by tag, so there the failure belongs to every call that was pending.
        is_involved = call.called <= communicator.broken_at if call.envelope else failure["number"] == call.number
        if failure["kind"] == "error" and is_involved:
            return PeerFailedError(message, ranks=failure["ranks"])
        was_late = communicator.shared.control.rank in failure["ranks"] and call.sequence not in failure["waiting"]
        if failure["kind"] == "timeout" and not was_late and (is_involved or call.deadline <= time.monotonic()):
            missing = [call.envelope.peer] if call.envelope and failure["ranks"] else failure["ranks"]
            return PeerTimeoutError(message, missing=missing)
        return GroupBrokenError(f"{call.name} {call.peers} cannot run, because {message}")

    def _warn_of_stall(self, calls: Sequence[Call]) -> None:
        """A recv that was only posted, or that a background thread waits for, holds nobody up."""
        shared = self._communicator.shared
        for call in calls:
            if call.number and not call.has_stalled and time.monotonic() - call.began >= shared.warn_after:
                described = activity(self._communicator, call)
                if described["waited"] >= shared.warn_after:
                    call.has_stalled = True
                    stalls.warn(shared.control, described, described["waited"], is_running=True)

    def _check_own_rank(self) -> None:
        shared = self._communicator.shared
        if shared.failure:
            raise self.fail_because([shared.control.rank], f"rank {shared.control.rank} {shared.failure}")
        shared.control.agent.answer_if_asked()

    def _diagnosis(self, call: Call) -> Diagnosis:
        return Diagnosis(self._communicator, call, self.non_members, self.peers_may_leave)

    def _posted_failure(self) -> Failure | None:
        communicator = self._communicator
        status = communicator.shared.control.status
        return communicator.failure or status.failure(communicator.name, communicator.generation)

    def _close_sequence(self, failure: Failure) -> Error:
        """The pair is not broken, so that what the peer sent under other tags is still delivered."""
        communicator, sequence = self._communicator, self._call.sequence
        communicator.closed_sequences[sequence] = failure
        communicator.shared.control.status.post_failure(sequence, None, failure)
        return PeerFailedError(failure["message"], ranks=failure["ranks"])
