"""Running a pair's sends, or its receives, on one thread however many tags are pending.

The first call of each tag waits for the peer's matching call. They all wait together, and whichever is matched runs.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from . import creation
from .call import Call, Direction
from .call_queue import CallQueue
from .communicator import Communicator
from .diagnosis import never_comes
from .matching import Matcher, PeerMatcher
from .operation import CallContext, Operation
from .watchdog import Watchdog, next_pause
from .work import Work

# A synchronous call waits for its peer for this many seconds on its own thread.
_INLINE_POLL = 0.002


class MessageQueue(CallQueue):
    def __init__(self, communicator: Communicator, direction: Direction) -> None:
        super().__init__(communicator)
        self._direction = direction
        # These are used only by the thread that runs calls: the inline caller, or else the worker.
        self._by_tag: dict[int, deque[Call]] = {}  # the pending calls that the worker has seen
        self._seen: set[Call] = set()
        self._to_begin: deque[Call] = deque()  # calls that are first in line for their tag, and have not begun
        self._waiting: dict[int, Call] = {}  # by tag: begun, and not yet matched
        self._check_at = 0.0
        self._blamed_call: Call  # the call that an error raised while waiting belongs to

    def start(self, call: Call, operation: Operation, finish: Callable[[Any], Any] | None = None) -> Work[Any]:
        work = super().start(call, operation, finish)
        if len(self._pending) > 1 and isinstance(matcher := self.communicator.matcher, PeerMatcher):
            matcher.link.wake(sender=self._direction == "send")
        if operation.meanwhile:
            operation.meanwhile()
        return work

    @property
    def buffered_bytes(self) -> int:
        """See `Link.buffered_bytes`. Negative for a link that buffers nothing, and until the pair has connected."""
        matcher = self.communicator.matcher
        return matcher.link.buffered_bytes if isinstance(matcher, PeerMatcher) else -1

    def _run_inline(self, call: Call, operation: Operation) -> Work[Any] | None:
        try:
            self._begin(call)
            if operation.meanwhile:
                operation.meanwhile()
            is_matched = self._await_match(once=True) is call
        finally:
            self._waiting.clear()
        if is_matched:
            self._communicate(call, operation)
            return None
        # The peer is not there yet. The worker goes on waiting, so that calls with other tags can be made meanwhile,
        # by other threads or by a signal handler on this one.
        pending = self._new_pending(call, operation)
        with self._shared.lock:
            if not self._pending:
                self._first_pending = call
            self._pending[call] = pending
            self._pending.move_to_end(call, last=False)
        return Work(pending.future, pending)

    def _run_next(self) -> bool:
        error = None
        try:
            self._sort_new_calls()
            while self._to_begin:
                self._begin(self._to_begin.popleft())
            if (call := self._await_match()) is None:
                return True
        except BaseException as raised:
            call, error = self._blamed_call, raised
        self._remove(call)
        return self._complete(self._pending[call], error)

    def _sort_new_calls(self) -> None:
        with self._shared.lock:
            new = list(takewhile(lambda call: call not in self._seen, reversed(self._pending)))
        for call in reversed(new):
            self._seen.add(call)
            same_tag = self._by_tag.setdefault(_tag(call), deque())
            same_tag.append(call)
            if len(same_tag) == 1:
                self._to_begin.append(call)

    def _remove(self, call: Call) -> None:
        tag = _tag(call)
        self._seen.remove(call)
        self._waiting.pop(tag, None)
        self._by_tag[tag].popleft()
        if self._by_tag[tag]:
            self._to_begin.append(self._by_tag[tag][0])
        else:
            del self._by_tag[tag]

    def _begin(self, call: Call) -> None:
        self._blamed_call, communicator = call, self.communicator
        if not call.number:  # a call that began inline already has its number
            communicator.begin(call)
            watchdog = Watchdog(communicator, call)
            if failure := communicator.failure_of(call):
                raise watchdog.error_for(failure)
            matcher = communicator.matcher or creation.connect_pair(CallContext(call, communicator, watchdog))
            if self._direction == "recv":
                with watchdog.translating_errors():
                    matcher.post_receive(_tag(call))
            else:
                matcher.post_send(_tag(call))
        check_at = min(time.monotonic() + next_pause(0), call.deadline)
        self._check_at = min(self._check_at, check_at) if self._waiting else check_at
        self._waiting[_tag(call)] = call

    def _await_match(self, *, once: bool = False) -> Call | None:
        """Wait until the peer has matched one of the waiting calls, and return that call.

        Returns None if a new call is made first, or with `once`, if the first poll finds nothing.
        """
        communicator, started = self.communicator, time.monotonic()
        matcher: Matcher = communicator.matcher  # type: ignore[assignment]
        poll = matcher.poll_sends if self._direction == "send" else matcher.poll_receives
        longest = matcher.link.longest_poll if isinstance(matcher, PeerMatcher) and not once else _INLINE_POLL
        self._blamed_call = next(iter(self._waiting.values()))
        watchdog = Watchdog(communicator, self._blamed_call)
        while True:
            if communicator.failure:
                raise watchdog.error_for(communicator.failure)
            if (now := time.monotonic()) >= self._check_at:
                self._check_at = self._check(now - started)
            with watchdog.translating_errors():
                tag = poll(self._waiting.keys(), min(longest, max(self._check_at - now, _INLINE_POLL)))
            if tag is not None:
                return self._waiting[tag]
            if once or len(self._pending) > len(self._seen):
                return None

    def _check(self, waited: float) -> float:
        """Raise if a waiting call has to give up. Returns when to check again."""
        communicator, usual = self.communicator, self._blamed_call
        departures = self._shared.control.status.departures(communicator.members).values()
        deserted = (
            call for each in departures for call in self._waiting.values() if never_comes(each, communicator, call)
        )
        self._blamed_call = next(deserted, usual)
        deadline = Watchdog(communicator, self._blamed_call).check()
        self._blamed_call = usual
        return min(time.monotonic() + next_pause(waited), deadline or math.inf)


def _tag(call: Call) -> int:
    assert call.envelope is not None
    return call.envelope.tag
