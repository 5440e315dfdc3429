"""An operation, from when the program submits it until the program has its result."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..._call_site import site_of
from ..._communicator.streams import CallStreams
from ..._future import Future
from ..._waiting import Deadline
from ...torch.private import running_backward
from .errors import HorovodInternalError
from .requests import Request

if TYPE_CHECKING:
    from .coordinator import Coordinator

_SECONDS_BETWEEN_LOOKS = 0.002, 0.05  # at first, and at most


class Submission:
    """Call `start` or `wait` next."""

    def __init__(self, coordinator: Coordinator, key: str, request: Request) -> None:
        self._coordinator, self._is_started = coordinator, False
        self.key, self.request = key, request
        self.site = site_of(sys._getframe(), or_main_thread=True)
        self.submitted = time.monotonic()
        self.future: Future[Any] = Future(self.site)
        self.streams: CallStreams | None = None
        self.is_announced = False
        self.has_late_member = False  # see `Entry.is_late`
        self.is_wait_optional = False
        self.is_wait_cancelled = False  # by whoever finds that an optional wait is a deadlock

    def start(self) -> Submission:
        """Let it run in the background, with all others that are pending."""
        self._is_started = True
        self._coordinator.ensure_running()
        return self

    def wait(self) -> Any:
        if not self.future.is_done:
            try:
                self._mark_program_as_waiting()
                if not self._is_started:
                    self._coordinator.run_rounds(until=self)
                self.future.result()
            finally:
                self._coordinator.stop_waiting_for(self)
        result = self.future.result()
        if self.streams:
            self.streams.join()
        return result

    def wait_unless_deadlocked(self, deadline: Deadline) -> bool:
        """For a wait that Horovod does not have. Returns whether the operation has succeeded, and raises nothing."""
        if not self.future.is_done:
            pause, longest = _SECONDS_BETWEEN_LOOKS
            try:
                self.is_wait_optional, self.is_wait_cancelled = True, False
                self._mark_program_as_waiting()
                self.start()
                while not (self.future.wait(pause) or self.is_wait_cancelled or deadline.expired):
                    pause = min(pause * 1.1, longest)
            finally:
                self._coordinator.stop_waiting_for(self)
                self.is_wait_optional = False
        return self.future.is_done and self.future.error is None

    def _mark_program_as_waiting(self) -> None:
        """On a GPU, backward runs on a thread of torch's, which the main thread waits for."""
        if threading.current_thread() is threading.main_thread() or running_backward() is not None:
            self._coordinator.wait_for(self)


def wait_for_all(submissions: Sequence[Submission]) -> None:
    """Raises the first error, but only once no operation writes to the program's tensors any more."""
    errors = []
    for submission in submissions:
        try:
            submission.wait()
        except HorovodInternalError as error:
            errors.append(error)
    if errors:
        raise errors[0]
