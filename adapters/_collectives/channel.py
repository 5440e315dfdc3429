"""A call's view of its transport: ranks in the caller's order, data of any length, and a watchdog on every wait."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import torch

from .._communicator.creation import connect_nccl
from .._communicator.operation import CallContext
from .._transport import buffers
from .._transport.backend import SingleTransport
from .._transport.buffers import ALIGNMENT, Parts, Scratch
from .._transport.interface import CPU, Collectives, DeviceTransport, Reducer, Slicing, Transport
from .._transport.shm_steps import NO_KERNEL, Kernel, Kind, Route, Step
from .._transport.shm_transport import SharedMemoryTransport
from .._waiting import Wait

T = TypeVar("T")

_NO_NCCL = "NCCL is not available, or two of the group's ranks share a GPU. Give each rank its own."
_NO_PEERS = SingleTransport()


class Channel:
    """Members are given as positions in the caller's order."""

    has_compared_fingerprints = False  # a large group compares them once, before its first handshake
    _device_transport: DeviceTransport | None = None  # once it is this call's turn to launch

    def __init__(self, context: CallContext) -> None:
        self.call = call = context.call
        self._context = context
        self._communicator = communicator = context.communicator
        self._watchdog = context.watchdog
        self.limits = limits = communicator.limits
        self.size = size = len(call.group.ranks)
        self.position: int = call.group.position  # type: ignore[assignment]
        self._order = call.group.order
        connection = communicator.connection if size > 1 else None
        self.backend: Transport = connection.transport if connection else _NO_PEERS
        self.transport: Transport = (connection and connection.shared_memory) or self.backend  # for CPU data
        self.shared = self.transport if isinstance(self.transport, SharedMemoryTransport) else None  # on one host
        self.is_large = size > limits.max_small_group and self.shared is None
        self.eager_bytes = limits.eager_bytes(size)
        # A call with at most this many bytes is one exchange between all members. A large group avoids those.
        self.max_eager_call = -1 if self.is_large else self.eager_bytes
        self.row_buffer = communicator.row_buffer

    def accelerator(self) -> torch.device:
        return self._context.current_accelerator()

    def staging_device(self, *, on_device: bool, nbytes: int = 0) -> torch.device:
        """Where that many bytes must be in order to be sent. For accelerator data this is a collective."""
        if not on_device:
            return CPU
        if self.shared:
            self.shared.recording = None  # its steps are not all that the call does
        if self.size == 1:
            return self._context.own_accelerator()
        reason = self._communicator.shared.control.backend.staging_reason
        if self._device_transport is None and reason is None:
            self._watchdog.wait_to_launch()
            with self._watchdog.translating_errors():
                self._device_transport = connect_nccl(self._context)
        if self._device_transport:
            return self._device_transport.device
        self._context.warn_of_staging(nbytes, reason or _NO_NCCL)
        return CPU

    def exchange(self, messages: Sequence[bytearray], capacity: int) -> list[memoryview]:
        """See `Transport.exchange`."""
        try:  # not `with`: this is the path of every small call
            if self._order is None:
                return [*self.transport.exchange(messages, capacity, self._watchdog.wait)]
            received = self.transport.exchange(self._sorted(messages), capacity, self._watchdog.wait)
        except Exception as error:
            self._watchdog.translate(error)
            raise
        return self.in_group_order(received)

    def step(self, kind: Kind, routes: Sequence[Route], *, is_shared: bool = False, kernel: Kernel = NO_KERNEL) -> Step:
        """For `run`, from routes in the caller's order."""
        for position, route in enumerate(routes):
            route.position = position
        return Step(kind, self._sorted(routes), is_shared, kernel)

    def run(self, steps: Sequence[Step]) -> bool:
        """Through `shared`. Returns False, with nothing received, if a member's header is not the expected one."""
        assert self.shared is not None
        with self._watchdog.translating_errors():
            task = self.shared.run(steps, self._watchdog.wait)
        self.call.met = self.call.met or task.met
        return not task.has_deviated

    def all_reduce(self, buffer: torch.Tensor, op: str) -> None:
        """One chunk, on the staging device."""
        self._run(buffer, lambda transport, wait: transport.all_reduce(buffer, op, wait))

    def all_to_all(self, sends: Parts, receives: Parts) -> None:
        """One chunk of bytes, on the staging device. This rank's own entries are ignored."""
        sends, receives = list(sends), list(receives)
        sends[self.position] = receives[self.position] = buffers.buffer_for((), sends[self.position].device)
        self._run(
            sends[0], lambda transport, wait: transport.all_to_all(self._sorted(sends), self._sorted(receives), wait)
        )

    def all_gather(self, parts: Parts) -> None:
        """One chunk of bytes, on the staging device. Each member has filled its own part."""
        parts, own = self._sorted(parts), self._index(self.position)
        self._run(parts[0], lambda transport, wait: transport.all_gather(parts, own, wait))

    def reduce_slices(self, slices: Parts, out: torch.Tensor, parts: Parts, reducer: Reducer) -> None:
        """One chunk, on the staging device; see `Slicing`. The reducer's rows have to be put `in_group_order`."""
        slicing = Slicing(slices, self.position, out, parts)
        if self._order is not None:
            slicing = Slicing(self._sorted(slices), self._index(self.position), out, parts and self._sorted(parts))
        self._run(out, lambda transport, wait: transport.reduce_slices(slicing, reducer, wait))

    def in_group_order(self, items: Sequence[T]) -> list[T]:
        """From the transport's order."""
        if self._order is None:
            return [*items]
        by_position = dict(zip(self._order, items, strict=True))
        return [by_position[position] for position in range(self.size)]

    def all_to_all_in_chunks(
        self,
        sends: Sequence[Parts],
        receives: Sequence[Parts],
        longest: int,
        *,
        on_device: bool = False,
        is_gather: bool = False,
        are_lone: bool = False,
    ) -> None:
        """An all-to-all of any size. All members pass the same `longest`: the most bytes that one sends to another.

        `is_gather` means that each member sends the same data to all peers, and `are_lone` that none sends one peer
        more than one contiguous tensor.
        """
        if longest == 0:
            return
        staging, me = self.staging_device(on_device=on_device, nbytes=longest), self.position
        step = max(self.limits.chunk_on(staging) // (self.size - 1) // ALIGNMENT * ALIGNMENT, ALIGNMENT)
        if staging != CPU:
            step = longest if are_lone else step  # lone tensors are sent from where they are, with no scratch memory
            # NCCL's own all-gather needs the parts side by side: in the result, or else in scratch memory.
            lone = [each[0] for each in self._sorted(receives)] if are_lone and all(receives) else None
            is_in_result = lone is not None and buffers.joined(lone) is not None
            is_gather &= is_in_result or min(step, longest) * self.size <= self.limits.device_chunk
        peers = [peer for peer in range(self.size) if peer != me]
        # The same list often goes to every peer, and is then packed only once.
        outgoing = {id(sends[peer]): buffers.chunks(sends[peer], step) for peer in peers}
        incoming = [buffers.chunks(() if peer == me else receives[peer], step) for peer in range(self.size)]
        if self.shared and not on_device:
            for _ in range(0, longest, step):
                chunk_of = {key: next(chunks, []) for key, chunks in outgoing.items()}
                sent = [chunk_of.get(id(parts), []) for parts in sends]
                self._move_on_host(sent, [next(chunks, []) for chunks in incoming], is_shared=is_gather)
            return
        nothing = buffers.buffer_for((), staging)
        for_sending = {key: Scratch(staging) for key in outgoing}
        for_receiving = [Scratch(staging) for _ in incoming]
        for _ in range(0, longest, step):
            packed = {
                key: buffers.packed(next(chunks, ()), staging, for_sending[key]) for key, chunks in outgoing.items()
            }
            targets = [next(chunks, []) for chunks in incoming]
            inboxes = [
                buffers.buffer_for(each, staging, scratch) for each, scratch in zip(targets, for_receiving, strict=True)
            ]
            if is_gather:
                self.all_gather([*inboxes[:me], packed[id(sends[peers[0]])], *inboxes[me + 1 :]])
            else:
                self.all_to_all([packed.get(id(parts), nothing) for parts in sends], inboxes)
            for inbox, target in zip(inboxes, targets, strict=True):
                buffers.unpack(inbox, target)
            del packed, inboxes, inbox  # staging allocates anew for each chunk

    def broadcast(self, parts: Parts, root: int, *, on_device: bool = False) -> None:
        """A sequence of bytes of any length, which is the same on every member."""
        if not (nbytes := buffers.length(parts)):
            return
        staging = self.staging_device(on_device=on_device, nbytes=nbytes)
        for chunk in buffers.chunks(parts, self.limits.chunk_on(staging)):
            if self.shared and not on_device:
                receives = [chunk if member == root != self.position else [] for member in range(self.size)]
                self._move_on_host([chunk if self.position == root else []] * self.size, receives, is_shared=True)
                continue
            buffer = (buffers.packed if self.position == root else buffers.buffer_for)(chunk, staging)
            self._broadcast_chunk(buffer, root)
            if self.position != root:
                buffers.unpack(buffer, chunk)

    def _move_on_host(self, sends: Sequence[Parts], receives: Sequence[Parts], *, is_shared: bool) -> None:
        """One chunk, through `shared`. Only strided tensors need scratch memory."""
        me, scratch = self.position, self._scratch
        distinct = {id(parts): parts for member, parts in enumerate(sends) if member != me}
        outboxes = {
            key: parts if _are_contiguous(parts) else [buffers.packed(parts, CPU, scratch[-1 - index])]
            for index, (key, parts) in enumerate(distinct.items())
        }
        routes = [
            Route(() if member == me else outboxes[id(sends[member])], parts) for member, parts in enumerate(receives)
        ]
        strided = [member for member, parts in enumerate(receives) if not _are_contiguous(parts)]
        for member in strided:
            routes[member].receive = [buffers.buffer_for(receives[member], CPU, scratch[member])]
        self.run([self.step(Kind.MOVE, routes, is_shared=is_shared)])
        for member in strided:
            buffers.unpack(routes[member].receive[0], receives[member])

    @cached_property
    def _scratch(self) -> dict[int, Scratch]:
        return defaultdict(lambda: Scratch(CPU))

    def _broadcast_chunk(self, buffer: torch.Tensor, root: int) -> None:
        self._run(buffer, lambda transport, wait: transport.broadcast(buffer, self._index(root), wait))

    def _run(self, buffer: torch.Tensor, collective: Callable[[Collectives, Wait], None]) -> None:
        """On the transport for that buffer. A launch on the GPU is watched from before it is made to its end."""
        watchdog, on_device = self._watchdog, self._device_transport
        try:  # not `with`, which would take as long as a round through shared memory
            if buffer.is_cpu or on_device is None:
                collective(self.transport, watchdog.wait)
                return
            monitor = self._communicator.shared.launch_monitor
            watched = monitor.watch(self._communicator, self.call, watchdog, on_device)
            collective(on_device, watchdog.wait)
            watched.launch = on_device.latest
            if watched.launch is None:
                monitor.forget(watched)
            if on_device.is_aborted:
                raise RuntimeError("the launch was aborted")
        except Exception as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError):  # as from a reduction's scratch memory
                watchdog.translate(error)
            raise

    def _index(self, position: int) -> int:
        """A member's rank in the transport, which numbers the members in ascending order."""
        return position if self._order is None else self._order.index(position)

    def _sorted(self, items: Sequence[T]) -> Sequence[T]:
        return items if self._order is None else [items[position] for position in self._order]


def _are_contiguous(parts: Parts) -> bool:
    return all(map(torch.Tensor.is_contiguous, parts))
