"""This rank's communicators: finding the one for a call, reporting on them, and ending them all at shutdown."""

import functools
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from weakref import WeakSet, WeakValueDictionary

from .._call_site import has_other_threads, main_thread_site
from .._errors import log, summarize
from .._exit_status import FailedExit
from .._locks import RLock
from .._membership.control_plane import ControlPlane
from .._membership.records import Departure, Failure, Report
from .._membership.store import StoreClient
from .._signals import reraise_if_from_handler
from .._transport.backend import Backend, Connection, Members
from .._waiting import polled
from .activities import activities
from .any_source import Senders, Source
from .call import Call, Envelope
from .call_queue import CallQueue
from .communicator import Communicator, Queue, SharedState
from .message_queue import MessageQueue
from .observer import Observer
from .ranks import CommunicatorId, ResolvedGroup
from .recorder import Recorder, failure_folder

_SECONDS_TO_ABANDON = 3.0
_SECONDS_TO_EXIT = 2.0
_SECONDS_FOR_PENDING_CALLS = 1.0


class Communicators:
    def __init__(
        self,
        backend: Backend,
        store: StoreClient,
        group_name: Callable[[Sequence[int]], str],
        recorder: Recorder,
        local_rank: int,
        *,
        shared_memory: bool,
        leaves_together: bool,
        warn_after: float,
    ) -> None:
        """Without `leaves_together`, closing waits for the peers only if they need this rank's store."""
        self.leaves_together = leaves_together
        self.extend_report: Callable[[Report], None] | None = None  # with operations that match by name
        self.on_leaving: Callable[[BaseException | None], None] | None = None  # called once, with the failure
        self._group_name = group_name
        self._pair_name = functools.lru_cache(1024)(group_name)
        # Weak, so that a communicator that is not in `SharedState.retained` lives only as long as a call uses it.
        self._all: WeakValueDictionary[CommunicatorId, Communicator] = WeakValueDictionary()
        self._replaced: WeakSet[Communicator] = WeakSet()  # shutdown still has to wait for their calls
        self._lock = RLock()
        self.recorder = recorder
        recorder.unfinished_calls = self._unfinished_calls
        self.observer = Observer(recorder, warn_after)  # before the control plane, whose agent may ask it at once
        self.control = self.observer.control = ControlPlane(backend, store, self.report, recorder.dump_on_failure)
        self.status = self.control.status
        self._shared = SharedState(self.control, recorder, local_rank, shared_memory, warn_after, self._lock)

    def queue_for(self, call: Call) -> CallQueue:
        """The queue that runs this call. Also sets `call.sequence`, and opens the communicator if necessary."""
        id, envelope = call.group.id, call.envelope
        communicator = self._shared.retained.get(id) or self.open(id, is_pair=envelope is not None)
        call.sequence = communicator.name if envelope is None else self._sequence_of(call.group.ranks, envelope)
        queue = communicator.queues[None if envelope is None else envelope.direction]
        assert isinstance(queue, CallQueue)
        return queue

    def open(self, id: CommunicatorId, *, is_pair: bool) -> Communicator:
        """The communicator with that id, which is made if there is none. It does not connect."""
        with self._lock:
            if (communicator := self._all.get(id)) is None:
                communicator = Communicator(id, self.name_of(id), self._shared, is_pair=is_pair)
                if is_pair:
                    communicator.queues["send"] = MessageQueue(communicator, "send")
                    communicator.queues["recv"] = MessageQueue(communicator, "recv")
                else:
                    communicator.queues[None] = CallQueue(communicator)
                self._all[id] = communicator
            if len(id.members) == 1:  # it needs no connection, and so would never be retained
                communicator.retain()
        return communicator

    def name_of(self, id: CommunicatorId) -> str:
        return id.name(self._group_name(id.members), self._shared.epochs.get(id, ""))

    def current(self) -> list[Communicator]:
        with self._lock:
            return list(self._all.values())

    def replace(self, broken: Sequence[Communicator], epoch: str) -> None:
        """Later calls get new communicators in place of these."""
        with self._lock:
            for each in broken:
                self._replaced.add(each)
                each.stop_retaining()
                self._shared.epochs[each.id] = epoch
                self._all.pop(each.id, None)

    def report(self) -> Report:
        with self._lock:
            communicators = self.current()
            calls = [activity for each in communicators for activity in activities(each)]
            begun = {sequence: count for each in communicators for sequence, count in each.begun.copy().items()}
        line, has_threads = str(main_thread_site()), has_other_threads()
        report = Report(
            calls=calls, observed=[], begun=begun, joined=[], deferred=[], line=line, has_threads=has_threads
        )
        self.observer.extend_report(report)
        if self.extend_report:
            self.extend_report(report)
        return report

    def senders(self, pairs: Sequence[ResolvedGroup], envelope: Envelope) -> Senders:
        """For receives from any of these pairs. Each lists its sender first."""
        sources = [Source(pair.ranks[0], pair.id, self._sequence_of(pair.ranks, envelope)) for pair in pairs]
        return Senders(self._shared, self._all.get, sources, envelope.tag)

    def await_calls(self, id: CommunicatorId) -> None:
        """Return once that communicator's pending calls have ended, as each does by its deadline."""
        if communicator := self._all.get(id):
            for call in communicator.calls():
                call.start_clock()
            polled(lambda: all(queue.is_idle for queue in communicator.queues.values()), longest_sleep=0.05)(math.inf)

    def connection_of(self, members: Members) -> Connection | None:
        communicator = self._shared.retained.get(CommunicatorId(members))
        return communicator.connection if communicator else None

    @property
    def is_closed(self) -> bool:
        return self._shared.is_closed

    @property
    def is_leaving_alone(self) -> bool:
        return self._shared.is_closed and not self.leaves_together

    def is_in_a_call(self) -> bool:
        """Whether this thread is in the middle of a call, as it can be in a signal handler."""
        entries = [each.__code__ for each in (CallQueue.run, CallQueue.repeat, CallQueue.start, Communicators.open)]
        return any(frame.f_code in entries for frame, _ in traceback.walk_stack(sys._getframe()))

    def depart(self, handling: BaseException | None = None) -> None:
        """Refuse new calls, and tell the peers so. Calls that were already made go on."""
        if not self._shared.is_closed:
            self.observer.finish(handling)
            self._announce_leaving(handling)
            self._shared.is_closed = True
            for call in self._unfinished_calls():
                call.start_clock()
            self.status.post_departure(self._departure(handling))

    def fail(self, failure: BaseException) -> None:
        """Tell the peers that this rank has failed, and make all of its calls give up."""
        if self._shared.failure:
            return
        self.observer.finish(failure)
        self._announce_leaving(failure)
        if failure_folder():  # first, since the launcher may kill every rank as soon as one peer has heard
            self._shared.recorder.dump_on_failure()
            self.control.agent.request_traces(self.control.backend.size)
        self._shared.is_closed, self._shared.failure = True, _explain(failure)
        self.status.post_departure(self._departure(None))

    def abandon(self, reason: str) -> None:
        """From any thread: make all calls fail, and stop using the store, without a word to the peers.

        Transfers on the GPU are aborted last, so no call that comes after one of them can succeed.
        """
        if self._shared.failure:
            return
        self._shared.is_closed, self._shared.failure, self.on_leaving = True, reason, None
        self.observer.stop()
        message = f"rank {self.control.rank} {reason}."
        for each in self.current():
            each.mark_broken(each.failure or Failure(kind="error", number=0, ranks=[], message=message, waiting=[]))
            if (connection := each.connection) and (nccl := connection.nccl):
                nccl.abort()
        self.control.agent.stop()
        self.control.client.stop()

    def call_instead_of_ending(self, give_up: Callable[[Sequence[int]], None] | None) -> None:
        """For a transfer on a stock backend or a GPU that cannot end. `give_up` gets the ranks that are missing."""
        self._shared.give_up = self.observer.give_up = give_up

    def close_connections(self, seconds: float = _SECONDS_FOR_PENDING_CALLS) -> None:
        """After `depart`: close the connections without the peers, if that is possible and no call still needs them."""
        if not self.leaves_together and self._drain(seconds):
            self.control.close_connections(broken=bool(self._replaced) or any(each.failure for each in self.current()))

    @property
    def is_disconnected(self) -> bool:
        return self.control.is_disconnected

    def close(self, failure: BaseException | None, timeout: float) -> None:
        try:
            if failure is None:
                self.depart()
                self._drain(math.inf)  # each call has its own deadline
        except BaseException as interruption:
            failure = interruption
            raise
        finally:
            if failure is not None:
                self.fail(failure)
            # If all ranks call sys.exit(2), each gets time to print why before the launcher kills it.
            linger = None if not self._shared.failure else _SECONDS_TO_EXIT if isinstance(failure, SystemExit) else 0.0
            is_idle = self._drain(_SECONDS_TO_ABANDON)
            self.close_connections(0)
            self.control.close(timeout, is_idle=is_idle, linger=linger)

    def _announce_leaving(self, failure: BaseException | None) -> None:
        on_leaving, self.on_leaving = self.on_leaving, None
        if on_leaving:
            try:
                on_leaving(failure)
            except Exception as error:  # the peers must still be told
                reraise_if_from_handler(error)
                log.exception("rankgroup: the report has failed")

    def _sequence_of(self, ranks: tuple[int, ...], envelope: Envelope) -> str:
        """Both ends list the sender first, so they get the same name, and the other direction gets another."""
        suffix = envelope.context and f"-in-{envelope.context}"
        if len(ranks) == 1 and envelope.direction == "recv":
            suffix += "-recv"  # this rank counts both ends
        return f"{self._pair_name(ranks)}-tag{envelope.tag}{suffix}"

    def _queues(self) -> list[Queue]:
        with self._lock:
            return [queue for each in [*self._all.values(), *self._replaced] for queue in each.queues.values()]

    def _unfinished_calls(self) -> list[Call]:
        return [call for queue in self._queues() for call in queue.calls()]

    def _drain(self, seconds: float) -> bool:
        queues = self._queues()
        for queue in queues:
            queue.ensure_worker()  # in case interrupts have kept a call from getting one
        monitor = self._shared.launch_monitor
        return polled(lambda: all(queue.is_idle for queue in queues) and monitor.is_idle(), longest_sleep=0.05)(seconds)

    def _departure(self, handling: BaseException | None) -> Departure:
        finished = dict(self.observer.message_counts)
        with self._lock:
            for communicator in self.current():
                still_to_run = [] if self._shared.failure else communicator.calls()
                if communicator.connection or communicator.matcher or still_to_run:
                    finished |= {communicator.name: 0, **communicator.finished}
                    for call in still_to_run:
                        finished[call.sequence] = finished.get(call.sequence, 0) + call.is_numbered
        return Departure(
            failure=self._shared.failure, handling=None if handling is None else summarize(handling), finished=finished
        )


def _explain(failure: BaseException) -> str:
    if isinstance(failure, FailedExit):
        return f"called sys.exit({failure.code!r}) at {failure.site}"
    return f"raised {summarize(failure)}"
