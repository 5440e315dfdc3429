"""The state that some ranks share: their connection, how far their calls have got, and whether they can go on."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from .._errors import GroupBrokenError, MismatchError, PeerTimeoutError
from .._locks import Lock, RLock
from .._membership.control_plane import ControlPlane
from .._membership.records import Failure
from .._transport.backend import Connection, Members
from .._transport.buffers import RowBuffer
from .._transport.limits import Limits
from .call import REFUSED, Call, Direction
from .launch_monitor import LaunchMonitor
from .matching import Matcher
from .ranks import CommunicatorId
from .recorder import Recorder
from .repeats import plans
from .trace_files import State

if TYPE_CHECKING:
    from .._transport._native import Ledger

_STATES: dict[type, State] = {
    MismatchError: "mismatched",
    PeerTimeoutError: "timed out",
    GroupBrokenError: "broken",
}


class Queue(Protocol):
    """What a communicator needs to know of its `CallQueue`s."""

    @property
    def is_idle(self) -> bool: ...

    def calls(self) -> list[Call]: ...

    def ensure_worker(self) -> None: ...


@dataclass(eq=False, slots=True)
class SharedState:
    """What all communicators of this rank have in common."""

    control: ControlPlane
    recorder: Recorder
    local_rank: int
    wants_shared_memory: bool
    warn_after: float  # the seconds until a stall warning
    lock: RLock = field(default_factory=RLock)  # held briefly, never while waiting
    retained: dict[CommunicatorId, Communicator] = field(default_factory=dict)  # connected or broken ones, kept alive
    epochs: dict[CommunicatorId, str] = field(default_factory=dict)  # of those that `Group.recover` has replaced
    # The unfinished calls that may launch on the GPU, in the order in which they were made. Only the first may launch,
    # because NCCL deadlocks if ranks launch on different groups in different orders.
    launch_order: dict[Call, None] = field(default_factory=dict)
    launch_monitor: LaunchMonitor = field(default_factory=LaunchMonitor)
    reasons_for_staging: set[str] = field(default_factory=set)  # that the user has been told of
    give_up: Callable[[Sequence[int]], None] | None = None  # see `Communicators.call_instead_of_ending`
    is_closed: bool = False  # new calls are refused
    failure: str | None = None  # what ended this rank; its calls give up

    def launching_before(self, call: Call) -> Call | None:
        """The call whose turn it is to launch, if `call` has to wait for it."""
        with self.lock:
            first = next(iter(self.launch_order), None)
            return first if first is not call and call in self.launch_order else None


class Communicator:
    """A communicator connects at its first call, and is marked broken after a timeout or a failure.

    A group's communicator has one queue of collectives. A pair's has one queue of sends and one of receives.
    """

    limits = Limits()

    def __init__(self, id: CommunicatorId, name: str, shared: SharedState, *, is_pair: bool) -> None:
        self.id = id
        self.name = name
        self.epoch = shared.epochs.get(id)
        self.members = id.members
        self.shared = shared
        self.is_pair = is_pair
        self.creator = shared.control.creator_for(id.members, is_pair=is_pair)
        self.queues: dict[Direction | None, Queue] = {}
        self.matcher: Matcher | None = None  # of a pair, once it is connected
        self.row_buffer = RowBuffer()

        self.connecting = Lock()
        self.generation: str | None = None  # the random id of the connection; set just before it is created
        self.connection: Connection | None = None
        self.rendezvous_keys: list[str] = []  # in the store, until `free`

        # How many calls of each sequence have begun and finished. The counts restart with each generation.
        self.begun: dict[str, int] = {}
        self.finished: dict[str, int] = {}

        self.failure: Failure | None = None
        self.broken_at = 0.0
        self.survivors: Members = ()  # once some of the members have gone on without the others
        self.timed_out: Call | None = None
        # Sequences of messages whose peer has shut down. What it sent under other tags can still be received.
        self.closed_sequences: dict[str, Failure] = {}

    @property
    def is_idle(self) -> bool:
        return all(queue.is_idle for queue in self.queues.values()) and self.shared.launch_monitor.is_idle(self)

    @property
    def _is_replaced(self) -> bool:
        return self.epoch != self.shared.epochs.get(self.id)

    def failure_of(self, call: Call) -> Failure | None:
        return self.failure or self.closed_sequences.get(call.sequence)

    def begin(self, call: Call) -> None:
        call.began = time.monotonic()
        call.generation = self.generation
        call.number = self.begun[call.sequence] = self.begun.get(call.sequence, 0) + 1
        call.state = "running"

    def end(self, call: Call, error: BaseException | None) -> None:
        state = "completed" if error is None else _STATES.get(type(error), "failed")
        if call.fields and call.fields[0][0] == REFUSED and state in ("completed", "mismatched"):
            state = "refused"
        with self.shared.lock:
            if call.number and self.failure is None and call.sequence not in self.closed_sequences:
                count = call.number if call.is_numbered else call.number - 1
                if self.connection is None and self.matcher is None:
                    count = 0  # it has been freed, or has never connected
                self.begun[call.sequence] = self.finished[call.sequence] = count
            self.shared.launch_order.pop(call, None)
            call.describe_leaves = None
            call.state, call.fields, call.ended = state, (), time.monotonic()

    def ledger_for(self, template: Call) -> Ledger:
        """Where the compiled code does what `begin` and `end` do, for calls like that one."""
        return self.begun, self.finished, template.sequence, self.shared.recorder, template

    def retain(self) -> None:
        """Keep it alive between calls."""
        with self.shared.lock:
            if not self._is_replaced:
                self.shared.retained[self.id] = self

    def stop_retaining(self) -> None:
        plans.clear()  # some refer to it
        with self.shared.lock:
            if not self._is_replaced:
                self.shared.retained.pop(self.id, None)

    def disconnect(self) -> None:
        """Release the connection without the other members. No call may be running."""
        if self.generation:
            self.connection = self.matcher = None
            self.creator.abandon(self.generation)

    def mark_broken(self, failure: Failure) -> None:
        self.retain()
        self.broken_at = self.broken_at or time.monotonic()
        self.failure = failure
        if (connection := self.connection) and (shared_memory := connection.shared_memory):
            shared_memory.stop()

    def calls(self) -> list[Call]:
        """The calls that are running or queued."""
        return [call for queue in self.queues.values() for call in queue.calls()]
