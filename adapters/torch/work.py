"""A torch `Work` for one of rankgroup's."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._base import threads


class Work(dist.Work):
    """`store` puts the result of `pending` into the caller's `outputs` as the call ends, waited for or not."""

    def __init__(self, pending: Any, outputs: Sequence[torch.Tensor], store: Callable[[Any], None]) -> None:
        super().__init__()
        self._pending, self._outputs, self._store = pending, list(outputs), store
        self._gpus: Any = list({each.device for each in self._outputs if each.is_cuda})
        self._stored: list[tuple[torch.device, Any]] = []  # CUDA events
        self._error: Exception | None = None
        self._settling, self._ended = threading.Lock(), threading.Event()
        self._ended.set() if pending is None else pending._when_done(self._settle)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._ended.wait(timeout.total_seconds()):
            raise RuntimeError(f"Work.wait timed out after {timeout.total_seconds():g} s; the call goes on")
        self._settle()
        if self._error is not None:
            raise self._error
        for gpu, event in self._stored:
            event.wait(torch.cuda.current_stream(gpu))
        return True

    def is_completed(self) -> bool:
        with contextlib.suppress(Exception):  # which `wait` raises
            return self._ended.is_set() and self.wait()
        return True

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        ended: torch.futures.Future[Any] = torch.futures.Future(devices=self._gpus)
        # Only an error raised in a callback is one to DistributedDataParallel's C++.
        future: torch.futures.Future[Any] = ended.then(lambda done: done.value())

        def complete() -> None:
            try:
                self.wait()
            except Exception as error:
                ended.set_exception(error)
            else:
                ended.set_result(self._outputs)

        # Not the lane's thread: a callback may make a call on this group, and wait for it.
        if self._ended.is_set() or not threads.try_start("future", complete):
            complete()
        return future

    def _settle(self) -> None:
        with self._settling:
            if self._pending is not None:
                try:
                    self._store(self._pending.wait())
                    self._stored = [(gpu, torch.cuda.current_stream(gpu).record_event()) for gpu in self._gpus]
                except Exception as error:
                    self._error = error
                self._pending = None
                self._ended.set()
