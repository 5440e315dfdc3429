"""One world of an elastic run: an ordinary job, which any thread can give up."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ... import _exit_status, _thread_pool
from ..._api import current
from ..._api.dispatch import CallBuilder
from ..._api.job import Job
from ..._api.settings import ManualLaunch, Settings
from ..._communicator.operation import Operation
from ..._future import Future
from ..._locks import RLock
from ..._membership import elastic_protocol as protocol
from ..._membership.elastic_protocol import Member, Order
from ..._transport import devices
from ..._transport.interface import CPU
from ..._values.move import GatherValues
from ..._waiting import Deadline, to_timedelta
from ...torch import private, store
from ...torch.engine import destroy
from .._torch_backend import groups

_SECONDS_TO_CONNECT = 5.0  # the store is there already, or has been closed for good


class World:
    job: Job

    def __init__(self, member: Member, order: Order, alarm: Callable[[Sequence[int]], None]) -> None:
        """`alarm` tells the leader of the ranks that a call has timed out on."""
        self._member, self._order, self._alarm = member, order, alarm
        self.number = order.world
        self.is_over = False
        self.has_trained = False
        self._lock = RLock()
        self._store: Any = None
        self._listener: Future[None] | None = None
        self._silence: Deadline | None = None
        self._is_started = self._is_kept = False

    def start(self, settings: Settings, *, with_torch: bool) -> None:
        order, self._store = self._order, self._connect()
        self._store.set_timeout(to_timedelta(_SECONDS_TO_CONNECT))  # the job's own connections take it from this one
        self._listener = _thread_pool.submit(self._await_end, long_lived=True)
        # NCCL's watchdog would end the process, or abort a call without our knowing that its result is undefined.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        launch = ManualLaunch(order.rank, order.size, self._store, self._member.local_rank, lambda: self.is_over)
        current.start("torch", replace(settings, manual=launch, started_by="elastic"), explicit=True)
        self.job = job = current.job()
        os.environ.update(RANK=str(order.rank), WORLD_SIZE=str(order.size))
        job.communicators.call_instead_of_ending(self._give_up)
        if job.status_server:
            job.status_server.changes = order.changes
        with self._lock:
            self._is_started = True
            if self.is_over:
                _abandon(job)
        if with_torch:
            start_torch_world(job)

    def run(self, name: str, operation: Operation) -> Any:
        return CallBuilder(name, None, None, async_op=False).run(operation)

    def gather(self, name: str, own: Any) -> list[Any]:
        gathered: list[Any] = self.run(name, GatherValues(own, None, None, allow_pickle=False))
        return gathered

    def confirm(self, own: Any = None) -> tuple[list[Any], bool]:
        """Returns every rank's value, and whether newcomers are waiting.

        If it returns on any rank, all had finished their work so far with defined results. For a rank gives up its
        calls before it aborts its transfers.
        """
        if module := devices.running_module():
            module.synchronize()
        is_wanted = False
        with self._lock:  # or the store might close under it
            if self.job.rank == 0 and not self.is_over:
                is_wanted = self._store.check([protocol.WANTED])
        rows = self.gather("commit", [own, is_wanted])
        return [value for value, _ in rows], rows[0][1]

    def timed_out_on(self) -> set[int]:
        communicators = self.job.communicators.current() if self._is_started else []
        failures = [each.failure for each in communicators if each.failure and each.failure["kind"] == "timeout"]
        return {rank for failure in failures for rank in failure["ranks"]}

    def watch_neighbour(self) -> None:
        """After the function has returned here. A rank may take days to finish, but not without answering."""
        job, control = self.job, self.job.communicators.control
        rank = (job.rank + 1) % job.size
        if control.client.lost or control.status.departures([rank]) or control.agent.collect_reports([rank])[rank]:
            self._silence = None
        elif (silence := self._silence) is None:
            self._silence = Deadline(job.settings.timeout)
        elif silence.expired:
            self._alarm([rank])

    def keep(self) -> None:
        """The function has finished, and the job goes on as an ordinary one."""
        self._is_kept = True
        self.job.communicators.call_instead_of_ending(None if self.job.device == CPU else _end_process)
        self.stop_listening()

    def stop_listening(self) -> None:
        """A thread that is still inside the store at exit aborts the process."""
        if self._listener and not (self.is_over or self._listener.is_done):
            with contextlib.suppress(RuntimeError):
                self._store.set(protocol.over_key(self._order.rank), "1")
        if self._listener:
            self._listener.wait(_SECONDS_TO_CONNECT)

    def _connect(self) -> Any:
        return store.connect(self._member.host, self._order.port, _SECONDS_TO_CONNECT)

    def _await_end(self) -> None:
        key = protocol.over_key(self._order.rank)
        with contextlib.suppress(RuntimeError):  # its store has been closed
            connection = self._connect()
            while not connection.check([key]):
                with contextlib.suppress(RuntimeError):  # after the store's own timeout of some weeks
                    connection.wait([key])
        if not self._is_kept:
            self._end()

    def _give_up(self, missing: Sequence[int]) -> None:
        self._alarm(missing)
        self._end()

    def _end(self) -> None:
        with self._lock:
            was_over, self.is_over = self.is_over, True
            if self._is_started and not was_over:
                _abandon(self.job)


def start_torch_world(job: Job) -> None:
    """torch.distributed's default group, on our backend."""
    if job.device != CPU:
        torch.accelerator.set_device_index(job.device)
    connection, hook = dist.PrefixStore("world", job.store.connect()), sys.excepthook
    timeout = to_timedelta(job.settings.timeout)
    store.set_timeout(connection, timeout)
    try:
        dist.init_process_group(groups.NAME, store=connection, rank=job.rank, world_size=job.size, timeout=timeout)
    finally:
        sys.excepthook = hook  # torch's would add one more prefix to every line in each world


def end_running_job() -> None:
    """Without waiting for any peer. It frees all that the job and the program's last attempt have held."""
    job = current.joined()
    if job:
        _abandon(job)
    engines = private.all_groups()
    if dist.is_initialized():
        dist.destroy_process_group()
    current.stop(RuntimeError("its world has ended"))
    private.forget_meshes()
    del job
    gc.collect()
    destroy(engines)


def _end_process(missing: Sequence[int]) -> None:
    """As NCCL's watchdog would, which is still off."""
    sys.stderr.write(f"rankgroup: this rank exits, since a call on the GPU cannot end. Missing ranks: {[*missing]}\n")
    _exit_status.at_once(1)


def _abandon(job: Job) -> None:
    job.communicators.abandon("has left its world, since the job's members are changing")
    groups.abort(private.all_groups(), on_cpu=job.settings.observes)
