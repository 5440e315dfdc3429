"""A torch `Work` for one of rankgroup's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ... import _thread_pool
from ..._call_site import caller_of, site_of
from ..._errors import DistTimeoutError, PeerTimeoutError
from ..._future import Future, completed, drop_tracebacks
from ..._signals import reraise_if_from_handler
from ..._transport.devices import running_module

# Comparing versions is slow, so it is done once.
_CPP_DROPS_WORKS = torch.__version__ < "2.7"

_DONE = completed(())
_in_use_by_cpp: set[Work] = set()


class Work(dist.Work):
    """`stored` is done once the call has ended and its result is in `outputs`. It holds the copy's CUDA events."""

    def __init__(self, outputs: Sequence[torch.Tensor], stored: Future[Any] | None = None) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self.source = -1  # of a recv, as a rank in the group
        self._pending: Any = None  # our own call, until it ends
        self._stored = stored or _DONE
        self._on_own_streams: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    @classmethod
    def of(cls, ours: Any, outputs: Sequence[torch.Tensor], store: Callable[[Any], object]) -> Work:
        """For one of our `Work`s. As that ends, `store` gets its result: a sparse sum still has to be copied out."""
        stored: Future[Any] = Future(ours._pending.call.site)
        work = cls(outputs, stored)
        work._pending, streams = ours._pending, ours._pending.streams
        if streams:
            work._on_own_streams = streams.selected
            streams.protect(each for each in outputs if not each.is_cpu)

        def finish() -> None:
            work._pending = None
            try:
                with work._on_own_streams():
                    store(ours.wait())
                    events = [(gpu, _current_stream(gpu).record_event()) for gpu in _gpus(outputs)]
            except Exception as error:
                reraise_if_from_handler(error)
                drop_tracebacks(error)
                stored.set_error(error)
            else:
                stored.set_result(events)

        ours._future.add_done_callback(finish)
        return work

    @classmethod
    def on_a_thread(cls, outputs: Sequence[torch.Tensor], task: Callable[[Work], object]) -> Work:
        """For a call that is made of several. `task` gets the new `Work`, and waits for them."""
        stored: Future[Any] = Future(site_of(sys._getframe()))
        work = cls(outputs, stored)

        def run() -> None:
            try:
                task(work)
            except Exception as error:
                drop_tracebacks(error)
                stored.set_error(error)
            else:
                stored.set_result([(gpu, _current_stream(gpu).record_event()) for gpu in _gpus(outputs)])

        _thread_pool.submit(run)
        return work

    def keep_if_for_cpp(self) -> Work:
        """torch 2.6's C++ does not keep the Python object of a Work, and without that it waits for ever.

        So keep it until its first use, unless it goes to one of torch.distributed's Python functions.
        """
        if _CPP_DROPS_WORKS and caller_of(sys._getframe()).file != dist.distributed_c10d.__file__:
            _in_use_by_cpp.add(self)
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        _in_use_by_cpp.discard(self)
        if pending := self._pending:
            pending.note_waiter()
        if timeout and not self._stored.wait(timeout.total_seconds()):
            raise RuntimeError(f"Work.wait timed out after {timeout.total_seconds():g} s; the call goes on")
        try:
            events = self._stored.result()
        except PeerTimeoutError as error:
            raise as_runtime_error(error) from error.__cause__
        for gpu, event in events:
            _current_stream(gpu).wait_event(event)
        return True

    def is_completed(self) -> bool:
        return self._stored.is_done and (self._stored.error is not None or self.wait())

    def is_success(self) -> bool:
        return self._stored.is_done and self._stored.error is None

    def exception(self) -> BaseException | None:
        return self._stored.error

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        _in_use_by_cpp.discard(self)
        ended: torch.futures.Future[Any] = torch.futures.Future(devices=_gpus(self._outputs))
        # DistributedDataParallel's C++ recognises an error only if a callback raised it.
        future: torch.futures.Future[Any] = ended.then(lambda done: done.value())

        def complete() -> None:
            with self._on_own_streams():  # or the program's stream would wait, and DDP would lose its overlap
                try:
                    self.wait()
                except Exception as error:
                    reraise_if_from_handler(error)
                    ended.set_exception(error)
                else:
                    ended.set_result(self._outputs)

        if self._stored.is_done:
            complete()
        else:  # not on the queue's thread, since the program's callback may make a call on this group and wait for it
            self._stored.add_done_callback(lambda: _thread_pool.submit(complete))
        return future


def as_runtime_error(error: PeerTimeoutError) -> DistTimeoutError:
    return DistTimeoutError(str(error), missing=error.missing)


def _gpus(tensors: Sequence[torch.Tensor]) -> Any:
    return list({each.device for each in tensors if not each.is_cpu}) if running_module() else []


def _current_stream(gpu: torch.device) -> Any:
    return torch.get_device_module(gpu).current_stream(gpu)
