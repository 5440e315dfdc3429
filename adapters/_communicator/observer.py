"""Diagnosis for the calls that go straight to a stock backend, such as NCCL.

A call only leaves a record. A helper thread compares the members' records, and ends the job if they disagree. If a
member does not come, it says so shortly before the backend's own timeout, which stays in charge.

It goes by the numbers of calls that the members have made, and never by whether a call has ended. To ask that, it would
have to keep the call's tensors alive and query the GPU, which would spoil a CUDA graph's capture.
"""

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from .. import _exit_status, _thread_pool
from .._errors import log
from .._future import Future
from .._locks import RLock
from .._membership.control_plane import ControlPlane
from .._membership.records import Activity, Report
from .._membership.store import Store, StoreLostError, peek
from .._waiting import polled
from . import stalls, wait_graph
from .call import Call
from .diagnosis import FOR_GROUPS, FOR_PAIRS, explain_departures
from .history import History
from .launch_order import LaunchOrder
from .recorder import Recorder, failure_folder

_PAUSE = 0.25
_SECONDS_BEFORE_TIMEOUT = 3.0  # asking the members takes up to half of that
_SECONDS_FOR_POSTS = 1.5
_CALLS_REPORTED = 16

_DISPUTED, _EXPLAINED = "disputed", "explained"  # keys: the name of a history, and that the user has been told


class Observer:
    control: ControlPlane

    def __init__(self, recorder: Recorder, warn_after: float) -> None:
        self._recorder, self._warn_after = recorder, warn_after
        self._awaited: Call | None = None  # the async call that the program has last waited for
        self._histories: dict[str, History] = {}
        self.message_counts: Counter[str] = Counter()  # by sequence
        self._messages: dict[str, Call] = {}  # each sequence's latest, until the peer is known to have come as far
        self._explained: dict[str, Call] = {}  # by sequence: the call whose wait has been looked into
        self._launches = LaunchOrder()
        self._lock = RLock()  # held for a whole look
        self._stopping = threading.Event()
        self._thread: Future[None] | None = None
        self.give_up: Callable[[Sequence[int]], None] | None = None  # on an overdue call, in place of the backend

    def open(self, history: History) -> History:
        """Start to compare it, and return it; or return the one that already has its name."""
        if self._thread is None:
            with contextlib.suppress(RuntimeError):  # no thread can start during exit on Python 3.12
                self._thread = _thread_pool.submit(self._run, long_lived=True)
        return self._histories.setdefault(history.name, history)

    def add_collective(self, history: History, call: Call, *, is_launch: bool) -> None:
        history.add(call)
        if is_launch:
            self._launches.calls.append(call)
        self._recorder.add(call)

    def add_message(self, sequence: str, call: Call) -> None:
        call.sequence = sequence
        self.message_counts[sequence] = call.number = self.message_counts[sequence] + 1
        self._messages[sequence] = call
        self._recorder.add(call)

    def note_wait(self, call: Call) -> None:
        """The program waits for an async call."""
        call.note_wait()
        call.waiter, self._awaited = threading.get_ident(), call
        self._recorder.statistics.awaited_later.append(call)

    def accept_any_number(self, sequence: str) -> None:
        """A recv from any source may answer the sends of that sequence, so they can no longer be counted."""
        self.message_counts[sequence] = sys.maxsize

    def close(self, histories: Sequence[History]) -> None:
        """The program has destroyed their group. Of two members, the later to do so compares the last calls."""
        for history in histories:
            history.status = "closed" if history.status == "open" else history.status
        if histories:
            self._look(histories)
        for history in histories:
            self._histories.pop(history.name, None)
            if not self._stopping.is_set():  # or the counts are still needed, for this rank's departure
                for table in (self._explained, self._messages, self.message_counts):
                    for sequence in [each for each in table.copy() if each.startswith(history.name)]:
                        table.pop(sequence, None)

    def stop(self) -> None:
        self._stopping.set()

    def finish(self, failure: BaseException | None) -> None:
        """This rank is leaving. A `RuntimeError` may be the backend's, which names nobody, so look for the cause."""
        if self._thread is None or self._stopping.is_set():
            return
        self._stopping.set()
        self._thread.wait(_thread_pool.JOIN_SECONDS)
        histories = [*self._histories.values()]
        if isinstance(failure, RuntimeError):

            def are_answered() -> bool:
                self._look(histories)
                return not any(map(History.unanswered, histories))

            polled(are_answered, longest_sleep=_PAUSE)(2 * _PAUSE)
            self._explain_waits([*filter(None, map(History.unanswered, histories)), *self._messages.copy().values()])
        self.close(histories)

    def extend_report(self, report: Report) -> None:
        histories = [each for each in self._histories.copy().values() if each.status != "unreliable"]
        report["begun"] |= {each.name: each.count for each in histories} | self.message_counts.copy()
        # The latest may wait even if the neighbours have answered it, or have yet to post an earlier one.
        calls = [call for each in histories for call in (each.unanswered(), each.latest)]
        calls += self._messages.copy().values()
        if (awaited := self._awaited) and awaited.sequence in report["begun"]:
            calls.append(awaited)
        latest = sorted({*filter(None, calls)}, key=lambda call: max(call.called, call.awaited))[-_CALLS_REPORTED:]
        report["observed"] = [*map(self._activity, latest)]

    def _run(self) -> None:
        while not self._stopping.wait(_PAUSE):
            self._look([*self._histories.copy().values()])
            self._explain_waits([call for call in self._messages.copy().values() if _is_nearly_due(call)])
            self._look_at_launch_order()
            self._warn_of_stalls()

    def _warn_of_stalls(self) -> None:
        calls = [*map(History.unanswered, self._histories.copy().values()), *self._messages.copy().values()]
        for call in filter(None, [*calls, self._awaited]):
            now = time.monotonic()
            if not call.has_stalled and now - call.called >= self._warn_after:
                described = self._activity(call)
                if described["waited"] >= self._warn_after and now + 2 * _SECONDS_BEFORE_TIMEOUT < call.deadline:
                    call.has_stalled = True
                    stalls.warn(self.control, described, described["waited"], is_running=False)

    def _look(self, histories: Sequence[History]) -> None:
        def exchange(store: Store) -> str:
            for history in histories:
                if not history.exchange(store):
                    store.compare_set(_DISPUTED, "", history.name)
            return peek(store, _DISPUTED) or ""

        with self._lock:
            client = self.control.client
            if client.is_stalled:
                return
            if disputed := self._histories.get(client.attempt(exchange, _SECONDS_FOR_POSTS) or ""):
                self._end_job(disputed)
            for history in histories:
                self._look_for_stall(history)

    def _look_for_stall(self, history: History) -> None:
        if (call := history.unanswered()) is None:
            return
        left = {rank: post for rank, post in history.posts.items() if post.status == "closed"}
        reasons = [
            f"rank {rank} has left the group "
            + (f"after call #{post.calls}, {post.latest}" if post.calls else "unused")
            for rank, post in left.items()
            if post.calls < call.number
        ]
        if reasons:
            self._warn(call, f"{'; '.join(reasons)}. Have every member make the same calls in the same order.")
        elif _is_nearly_due(call):
            self._explain_waits([call])
        if reasons or call.deadline < time.monotonic():  # the backend fails the call, and the program may go on
            history.status = "unreliable"

    def _look_at_launch_order(self) -> None:
        """Only in the last seconds before the backend would give up on a rank that has stopped launching."""
        calls, control = self._launches.calls, self.control
        if calls and _is_nearly_due(calls[-1]) and time.monotonic() < calls[-1].deadline:
            histories = [each for each in self._histories.copy().values() if each.status == "open"]
            peers = {peer for history in histories for peer in history.posts} if len(histories) > 1 else ()
            compare = partial(self._launches.compare, rank=control.rank, peers=peers)
            if peers and (found := control.client.attempt(compare)):
                calls.clear()
                self._warn(*found)

    def _explain_waits(self, calls: Sequence[Call]) -> None:
        """Ask the members of these calls where they are, once for each call, and tell the user of those that lag."""
        calls = [call for call in calls if self._explained.get(call.sequence) is not call]
        if not calls:
            return
        control = self.control
        reports = wait_graph.collect(control.agent, {rank for call in calls for rank in call.group.ranks})
        for call in calls:
            missing = [rank for rank in wait_graph.missing_from(self._activity(call), reports) if rank != control.rank]
            gone = control.status.departures(missing)
            if all(rank in gone and gone[rank]["finished"].get(call.sequence, 0) >= call.number for rank in missing):
                if self._messages.get(call.sequence) is call:
                    self._messages.pop(call.sequence, None)
                continue
            self._explained[call.sequence] = call
            advice = FOR_PAIRS if call.envelope else FOR_GROUPS
            reason = wait_graph.explain_absence(missing, reports, control.status.silence_message)
            if gone:
                # A rank that was killed may have made more calls than it has posted, but not this rank's latest.
                history = self._histories.get(call.sequence)
                is_stale = history and any(history.posts[rank].status == "open" for rank in history.posts.keys() & gone)
                self._warn((history and is_stale and history.latest) or call, f"{explain_departures(gone)}.")
            elif cycle := wait_graph.find_deadlock(control.rank, reports):
                remedy = "Reorder these calls, or use batch_isend_irecv." if call.envelope else advice.deadlock
                self._warn(call, f"{reason}. {wait_graph.explain_deadlock(cycle)}\n{remedy}")
            else:
                self._warn(call, f"{reason}. {advice.absence}")
            if self.give_up and self._activity(call)["waited"]:
                self.give_up(wait_graph.with_awaited(missing, reports))

    def _activity(self, call: Call) -> Activity:
        """A wait for a later collective of the same group is a wait for this one too."""
        now, history = time.monotonic(), self._histories.get(call.sequence)
        awaited = call if call.awaited or not history else history.latest or call
        is_awaited = self._recorder.statistics.is_awaited(awaited)
        return Activity(
            title=call.title,
            site=str(call.site),
            communicator=call.sequence,
            sequence=call.sequence,
            members=list(call.group.id.members),
            number=call.number,
            age=now - call.called,
            waited=now - awaited.awaited if is_awaited else 0.0,
            blocks=call.waiter is not None,
            has_met=False,
        )

    def _warn(self, call: Call, reason: str) -> None:
        """Once for all members."""
        control, own = self.control, str(self.control.rank)
        call.state, call.ended = "running", 0.0
        teller = control.client.attempt(lambda store: store.compare_set(f"{call.sequence}/stall{call.number}", "", own))
        if teller is None or teller.decode() == own:
            message = "rankgroup: on rank %s, %s, at %s, has waited %.1f s, and its timeout is %g s: %s"
            log.warning(message, own, call.title, call.site, time.monotonic() - call.called, call.timeout, reason)
            if failure_folder():
                self._recorder.dump_on_failure()
                control.agent.request_traces(control.backend.size)

    def _end_job(self, history: History) -> NoReturn:
        """The calls have been launched, so their results are undefined, and the program must not go on with them."""
        client, own = self.control.client, str(self.control.rank)
        with contextlib.suppress(OSError, ValueError, StoreLostError):  # nothing may prevent the exit
            self._recorder.dump_on_failure()
            client.attempt(history.post_calls, _SECONDS_FOR_POSTS)
            teller = client.attempt(lambda store: store.compare_set(f"{history.name}/teller", "", own))
            if teller is None or teller.decode() == own:
                client.until(history.have_all_posted_calls)(_SECONDS_FOR_POSTS)
                explanation = client.attempt(history.explain_disagreement, _SECONDS_FOR_POSTS)
                explanation = explanation or f"the members of {list(history.ranks)} have made different calls."
                sys.stderr.write(f"rankgroup: {explanation}\nMake the calls agree. The job ends here.\n")
                sys.stderr.flush()
                client.attempt(lambda store: store.set(_EXPLAINED, "1"))
            else:  # the launcher kills every rank once one has ended
                client.until(lambda store: store.check([_EXPLAINED]))(3 * _SECONDS_FOR_POSTS)
        _exit_status.at_once(1)


def _is_nearly_due(call: Call) -> bool:
    return time.monotonic() > call.deadline - min(_SECONDS_BEFORE_TIMEOUT, call.timeout / 2)
