"""The transport for GPU tensors. A collective is one launch, which the current stream waits for, and not the CPU."""

import hashlib
import os
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import _thread_pool
from .._future import Future
from .._locks import Lock
from .._signals import reraise_if_from_handler
from .._transport import buffers
from .._transport.interface import CPU, DeviceTransport, Transport
from .._waiting import Wait
from . import private
from .engine import all_reduce_options, all_to_all_options, broadcast_options

_SUCCESS = 0  # of torch's WorkResult
_SECONDS_TO_ABORT = 5.0


def identity_of(gpu: torch.device) -> str | None:
    """What must differ between the ranks of an NCCL communicator. None if NCCL cannot serve this device."""
    if gpu.type != "cuda" or not private.has_nccl():
        return None
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "").strip() == "1" and private.nccl_version() >= (2, 30)
    # NCCL also lets ranks share a GPU if it takes them to be on different hosts.
    sharer = os.getpid() if may_share else os.environ.get("NCCL_HOSTID")
    return f"{torch.cuda.get_device_properties(gpu).uuid} {sharer}"


def can_serve(gpu: torch.device, transport: Transport, own: int, size: int, wait: Wait) -> bool:
    """Whether every member has NCCL, and a GPU of its own. It is a collective on the members' `transport`."""
    digests = torch.zeros(size, dtype=torch.int64, device=CPU)
    if (identity := identity_of(gpu)) is not None:
        digests[own] = int(hashlib.blake2b(identity.encode(), digest_size=7).hexdigest(), 16)
    transport.all_reduce(digests, "sum", wait)
    return len(set(digests.tolist()) - {0}) == size


def allow_sharing_gpus() -> None:
    """For tests on a host with too few GPUs: NCCL then takes each process for a host, and connects them by sockets.

    NCCL reads this once, so call it before the first GPU collective.
    """
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"


class _Launch(NamedTuple):
    """It does not keep torch's `Work`, which would keep the tensors."""

    outcome: Any  # a future, which torch's own watchdog thread completes a little after the kernel has ended or failed
    ended: Any  # an event

    def is_known_to_have_ended(self) -> bool:
        return bool(self.outcome.done()) and not self.has_failed()

    def has_failed(self) -> bool:
        return bool(self.outcome.done()) and int(self.outcome.value()) != _SUCCESS

    def has_ended(self) -> bool:
        try:
            return bool(self.ended.query())
        except RuntimeError as error:  # a CUDA error ends every kernel, and the program's next CUDA call raises it too
            reraise_if_from_handler(error)
            return True


class NcclTransport(DeviceTransport):
    def __init__(self, engine: private.Engine, device: torch.device) -> None:
        self._engine, self._module = engine, torch.get_device_module(device)
        self.device = device
        self._aborting: Future[None] | None = None
        self._lock = Lock()

    def connect(self, wait: Wait) -> None:
        """NCCL connects within its first collective, and without a deadline. So a helper thread makes that one."""
        stream = self._module.current_stream(self.device)

        def launch_first() -> None:
            with self._module.device(self.device), self._module.stream(stream):
                self.all_reduce(torch.zeros(1, dtype=torch.float32, device=self.device), "sum", wait)

        connected = _thread_pool.submit(launch_first)
        wait(connected.wait)
        connected.result()

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        self._order_stream(self._open().alltoall(list(receives), list(sends), all_to_all_options()))

    def all_gather(self, parts: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        """Equal parts take NCCL's own algorithm, through scratch memory unless they are adjacent."""
        if len({part.nbytes for part in parts}) > 1:
            super().all_gather(parts, own, wait)
            return
        in_place = buffers.joined(parts)
        whole = buffers.buffer_for(parts, self.device) if in_place is None else in_place
        self._order_stream(private.all_gather_flat(self._open(), whole, parts[own]))
        if in_place is None:
            for member, received in enumerate(whole.chunk(len(parts))):
                if member != own:
                    parts[member].copy_(received)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        self._order_stream(self._open().broadcast([buffer], broadcast_options(root)))

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        self._order_stream(self._open().allreduce([buffer], all_reduce_options(op)))

    def abort(self) -> None:
        """On a thread of its own: it waits for the GPU, where a kernel of another group may be stuck too."""
        with self._lock:
            self.is_aborted = True
            self._aborting = self._aborting or _thread_pool.submit(
                partial(private.close_nccl, self._engine, broken=True)
            )

    def close(self, *, broken: bool) -> None:
        if broken:
            self.abort()
        if self._aborting:
            self._aborting.wait(_SECONDS_TO_ABORT)
        else:
            private.close_nccl(self._engine, broken=False)

    def _open(self) -> private.Engine:
        if self.is_aborted:  # torch would try to connect again
            raise RuntimeError("NCCL's communicator has been aborted")
        return self._engine

    def _order_stream(self, work: Any) -> None:
        work.wait()
        if self._module.is_current_stream_capturing():
            self.latest = None  # it is only being recorded, for a CUDA graph
        else:
            self.latest = _Launch(work.get_future_result(), self._module.current_stream(self.device).record_event())
