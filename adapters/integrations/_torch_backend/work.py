"""A torch `Work` for a call that rankgroup carries."""

from __future__ import annotations

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ... import _thread_pool
from ..._call_site import TORCH_WRAPPERS, caller_of
from ..._communicator import work as core
from ..._errors import DistTimeoutError, PeerTimeoutError
from ..._signals import reraise_if_from_handler
from ...torch import private
from .callbacks import CallbackQueue, is_in_a_callback
from .interrupts import finish
from .request import Request, Tensors

_FINISHED = core.finished(None)

# torch's C++ does not keep the Python object of a Work, and without that it would wait for ever. So one that C++ has
# asked for is kept until its first use, and without its tensors for a while longer, since that may not be the last.
_unused_by_cpp: set[Work] = set()
_used_by_cpp: deque[Work] = deque(maxlen=1024)
# DDP's `join` hands the Work of an all_reduce to C++, and drops its own reference.
_kept_for_join: deque[Work] = deque(maxlen=64)


class Work(dist.Work):
    """The call's timeout counts from when the program first waits for it."""

    source = -1  # of a recv, as a rank in the group
    _is_for_cpp = False

    def __init__(
        self, outputs: Tensors, ours: core.Work[Any] = _FINISHED, callbacks: CallbackQueue | None = None
    ) -> None:
        """A collective has its group's `callbacks`. A message has no place in their order."""
        super().__init__()
        self._outputs, self._ours, self._callbacks = list(outputs), ours, callbacks
        self.start_clock: Callable[[], None] = _nothing
        if pending := ours._pending:
            pending.call.delay, self.start_clock = math.inf, pending.call.start_clock

    @classmethod
    def joining(cls, works: Sequence[Work]) -> Work:
        """One for several calls, which have been started one by one."""
        ended = _thread_pool.submit(lambda: [work.wait() for work in works])
        return cls([output for work in works for output in work.result()], core.Work(ended))

    def for_dispatcher(self, request: Request) -> Any:
        if request.is_from_python:
            private.caller.returned = self
            if self._callbacks and request.is_async and _is_called_by_join():
                _kept_for_join.append(self)
        if not request.is_from_python or private.is_kept_by_cpp():
            self._is_for_cpp = not request.is_from_python
            _unused_by_cpp.add(self)
        return self.boxed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.start_clock()
        if timeout and not self._ours._wait_at_most(timeout.total_seconds()):
            raise RuntimeError(f"Work.wait timed out after {timeout.total_seconds():g} s; the call goes on")
        if self in _unused_by_cpp:
            _unused_by_cpp.discard(self)
            _used_by_cpp.append(self)
            self._outputs = []
        try:
            finish(self._ours)
        except PeerTimeoutError as error:
            raise as_runtime_error(error) from error.__cause__
        self._ours = _FINISHED
        return True

    def is_completed(self) -> bool:
        if self._callbacks:  # a program may poll a recv for as long as it likes
            self.start_clock()
        return self._ours.done() and (self.exception() is not None or self.wait())

    def is_success(self) -> bool:
        return self._ours.done() and self.exception() is None

    def exception(self) -> BaseException | None:
        return self._ours._future.error

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        outputs, devices = self._outputs, {each.device for each in self._outputs if each.is_cuda}
        if self._is_for_cpp and outputs and outputs[0].dtype is torch.float16:  # DDP's built-in hook takes no other
            self.wait()
            return private.tensor_list_future(outputs)
        ended: torch.futures.Future[Any] = torch.futures.Future(devices=[*devices])
        # DistributedDataParallel's C++ recognises an error only if a callback raised it.
        future: torch.futures.Future[Any] = ended.then(lambda done: done.value())

        def complete() -> None:
            try:
                self.wait()
            except Exception as error:
                reraise_if_from_handler(error)
                ended.set_exception(error)
            else:
                ended.set_result(outputs)

        self.start_clock()
        if pending := self._ours._pending:
            private.once_backward_ends(pending.call.note_wait)
        if not all(each.is_cpu for each in outputs):
            complete()  # on the caller's stream. This waits for the peers, but not for the device
        elif self._callbacks and not self._is_for_cpp:
            # Within a callback it completes now, as on NCCL. Another group's thread might wait for this one's.
            if (self._ours.done() or is_in_a_callback()) and not self._callbacks.holds_calls_back:
                complete()
            else:
                self._callbacks.submit(complete)
            self._callbacks.keep_order_of(future)
        elif self._ours.done():
            complete()
        else:  # not on the queue's thread, since a callback may make a call on this group and wait for it
            self._ours._future.add_done_callback(lambda: _thread_pool.submit(complete))
        return future


def as_runtime_error(error: PeerTimeoutError) -> DistTimeoutError:
    return DistTimeoutError(str(error), missing=error.missing)


def _is_called_by_join() -> bool:
    return caller_of(sys._getframe(), TORCH_WRAPPERS).file.endswith(os.path.join("algorithms", "join.py"))


def _nothing() -> None:
    pass
