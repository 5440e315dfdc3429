"""Collectives between the members on one host. `native/collectives.h` explains how they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from .._waiting import Wait
from . import shm_segment
from .interface import EMPTY, PeerGoneError, Reducer, Slicing, Traits, Transport
from .shm_steps import NO_KERNEL, Kernel, Kind, Route, Step, for_program, kernel_for

if TYPE_CHECKING:
    from ._native import Program, Span, Task
    from ._native import Route as NativeRoute

# A round moves at most this much from one member to another. It is still in the cache when the peer reads it.
_PIECE = 128 << 10
_FOR_HEADER = 64


class SharedMemoryTransport(Transport):
    traits = Traits(shared_memory="all")

    recording: list[Step] | None = None
    """If it is set, it gets the steps that `run` completes."""

    def __init__(self, segment: shm_segment.Segment, backend: Transport) -> None:
        self._segment, self._backend, self._own, self._size = segment, backend, segment.own, len(segment.ranks)
        self._group = shm_segment.native.Group(segment.descriptor, self._size, self._own)
        self._piece = min(shm_segment.native.frame_capacity(self._size) - _FOR_HEADER, _PIECE)

    def compile(self, steps: Sequence[Step], locate: Callable[[torch.Tensor], Span]) -> Program:
        """`locate` says where a tensor lies in the operands."""
        lowered = tuple([for_program(step, self._own, self._piece, locate) for step in steps])
        return shm_segment.native.Program(self._group, lowered)

    def run(self, steps: Sequence[Step], wait: Wait) -> Task:
        """Only the first step may have headers. If the task has deviated, an exchange has to follow."""
        addresses: list[int] = []

        def locate(part: torch.Tensor) -> Span:
            addresses.append(part.data_ptr())
            return len(addresses) - 1, 0, part.nbytes

        task = shm_segment.native.Task(self.compile(steps, locate), addresses, steps)
        self.finish(task, wait)
        if self.recording is not None and not task.has_deviated:
            self.recording += steps
        return task

    def finish(self, task: Task, wait: Wait) -> None:
        try:
            if not task.ready(0):
                wait(partial(self._is_ready, task))
        except BaseException:
            self.stop()
            raise

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        to_peers = {id(message) for member, message in enumerate(messages) if member != self._own}
        routes: list[NativeRoute] = [([], [], message, b"", 0) for message in messages]  # a `Step` would take longer
        program = shm_segment.native.Program(
            self._group, ((Kind.EXCHANGE, tuple(routes), len(to_peers) == 1, 0, *NO_KERNEL),)
        )
        self.finish(shm_segment.native.Task(program, [], None), wait)
        return [memoryview(message) for message in self._group.received()]

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        self.run([Step(Kind.MOVE, [Route([x], [y]) for x, y in zip(sends, receives, strict=True)])], wait)

    def all_gather(self, parts: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        routes = [Route() if member == own else Route([parts[own]], [part]) for member, part in enumerate(parts)]
        self.run([Step(Kind.MOVE, routes, is_shared=True)], wait)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        self.all_gather([buffer if member == root else EMPTY for member in range(self._size)], self._own, wait)

    def reduce_slices(self, slicing: Slicing, reducer: Reducer, wait: Wait) -> None:
        slices, own, out, parts = slicing
        self.reduce_scatter(slices, out, kernel_for(slices[own].dtype, reducer.op), wait, reducer.positions)
        if parts:
            self.all_gather(parts, own, wait)

    def reduce_scatter(
        self, slices: Sequence[torch.Tensor], out: torch.Tensor, kernel: Kernel, wait: Wait, order: Sequence[int] = ()
    ) -> None:
        """`order` has the position of each member's row, unless that is its own index."""
        routes = [Route([each], position=order[member] if order else member) for member, each in enumerate(slices)]
        routes[self._own].receive = [out]
        self.run([Step(Kind.REDUCE_SCATTER, routes, kernel=kernel)], wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        self._backend.all_reduce(buffer, op, wait)

    def stop(self) -> None:
        self._group.stop()

    def close(self, *, broken: bool) -> None:
        self._group.close()
        self._segment.close()

    def _is_ready(self, task: Task, seconds: float) -> bool:
        if self._segment.poll(task.ready, seconds):
            return True
        gone = [
            member for member, is_late in enumerate(self._group.awaited()) if is_late and self._segment.has_left(member)
        ]
        gone = [member for member in gone if self._group.awaited()[member]]  # or it posted before it left
        if gone and not task.ready(0):  # the group's own thread may be waiting in a later task by now
            raise PeerGoneError(self._segment.ranks[gone[0]])
        return bool(gone)
