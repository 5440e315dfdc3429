"""`rankgroup run -n` and `--min-ranks`: running the ranks as children of this process, which holds the job's store.

With `-n`, each host has a supervisor. Another launcher ends the whole job when one of its processes fails, so there
`--min-ranks` makes each of those a supervisor with one rank. Rank 0's holds the store, and decides the outcome.
"""

from __future__ import annotations

import os
import re
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from .. import _exit_status, _network, _process, _thread_pool
from .._errors import Error
from .._membership import elastic_protocol
from .._membership.elastic_protocol import Member
from .._membership.launcher import SUPERVISOR, is_torchrun_worker
from .._membership.store import Store, StoreClient, enqueue, peek
from .._waiting import Deadline
from . import run_join, run_variables
from .run_leader import Leader
from .run_newcomers import Newcomers, Slot
from .run_notes import VARIABLE, Notes, say
from .run_outcome import EXITS, POLLS, SECONDS_OF_ABSENCE, Heartbeats, Judge
from .run_size import Size, UsageError
from .run_variables import Share
from .supervisor import Supervisor

_OUTCOME, _FINISHED = "supervisor/outcome", "supervisor/finished"

_SECONDS_BETWEEN_POLLS = 0.05
_SECONDS_TO_READ_OUTCOME = 2.0
_SECONDS_FOR_A_SLOW_STORE = 10.0


class Options(NamedTuple):
    command: Sequence[str]  # of each rank
    min_ranks: int | None
    grace: float
    timeout: float
    replacements: int

    @property
    def is_elastic(self) -> bool:
        return bool(self.min_ranks or self.replacements or run_join.secret())


def run(size: Size, options: Options) -> int:
    """Returns the exit status."""
    count, launch = size.ranks, size.launch
    if count is None:  # supervise the one rank that the launcher meant this process to be
        if launch.tells_size:
            _check_min_ranks(options, launch.size)
        own, listener = run_variables.agree(launch, options.timeout)
        rank, total = int(own["RANK"]), int(own["WORLD_SIZE"])
        if is_torchrun_worker():  # its own variables stay, except for the store's address
            own = {name: value for name, value in own.items() if name.startswith(("MASTER_", "HOROVOD_"))}
        share = Share({rank: own}, range(total), listener)
    elif launch.size == 1 and launch.tells_size:
        host = os.environ.get("MASTER_ADDR", "").strip() if run_join.secret() else ""  # where other hosts may join
        try:
            listener = _network.listen(
                _network.LOOPBACK if not host or _network.names_loopback(host) else host, size.port
            )
        except OSError as error:
            place = f"{host}:{size.port}" if host else f"port {size.port}"
            option = "--master-addr or --master-port" if host else "--master-port"
            raise UsageError(f"cannot listen on {place} ({error.strerror}); pass another {option}") from None
        address, port = listener.getsockname()[:2]
        share = Share(run_variables.for_one_host(count, port, address), [0] * count, listener)
    else:
        try:
            share = run_variables.agree_on_ranks(launch, count, options.timeout, is_by_host=size.is_by_host)
        except Error as error:  # the nodes meet as ranks do, and the message speaks of those
            words = {"world_size": "--nnodes", "every rank call init": "every node run this command", "rank": "node"}
            raise UsageError(
                re.sub(r"world_size|every rank call init|\brank(?=s?\b)", lambda found: words[found[0]], str(error))
            ) from None
    _check_min_ranks(options, len(share.first_ranks))
    return _run(share, options, source=size.source)


def join(address: str, count: int, options: Options) -> int:
    """Add ranks to a running job. Returns the exit status."""
    host, port = run_join.read_address(address)
    if not run_join.secret():
        raise UsageError(f"--join needs the variable {run_join.SECRET}, with the same value as for the job")
    try:
        socket.create_connection((host, port), _SECONDS_FOR_A_SLOW_STORE).close()
    except OSError as error:
        raise UsageError(f"--join: no job answers at {host}:{port} ({error.strerror or error})") from None
    from ..torch import store

    def apply() -> tuple[store.Client, range, int]:
        connection = store.connect(host, port, _SECONDS_FOR_A_SLOW_STORE)
        return connection, *run_join.apply(connection, count)

    applied = _thread_pool.submit(apply)  # another kind of server may never answer
    if not applied.wait(1.5 * _SECONDS_FOR_A_SLOW_STORE) or isinstance(applied.error, RuntimeError):
        say(f"--join: what listens at {host}:{port} is not a job under `rankgroup run`")
        _exit_status.at_once(2)
    connection, members, size = applied.result()
    supervisor, client = Supervisor(options.grace), StoreClient(lambda: connection, "outside")
    newcomers = Newcomers(
        supervisor, options.command, Member(os.getpid(), host, port, members[0], 0), options.replacements
    )
    for local_rank, member in enumerate(members):
        newcomers.slots[member] = Slot(local_rank, (size + local_rank, size + count))
        newcomers.due[member] = Deadline(0)
    supervisor.forward_signals()
    try:
        return _watch(supervisor, newcomers, client, None, members[0], lambda: False, may_leave=False, is_guest=True)
    finally:
        supervisor.kill()
        client.stop()
        _thread_pool.stop()


def _check_min_ranks(options: Options, size: int) -> None:
    if options.min_ranks and options.min_ranks > size:
        raise UsageError(f"--min-ranks is {options.min_ranks}, but the job has only {size}{'; pass -n' * (size == 1)}")


def _run(share: Share, options: Options, *, source: str) -> int:
    """`source` is the setting that has asked for the ranks, if one has."""
    by_rank, first_ranks, listener = share
    size, supervisors = len(first_ranks), len(set(first_ranks))
    if listener and (shortage := _process.reserve_descriptors(32 + 8 * size, f"a job of {size} ranks")):
        raise UsageError(f"the supervisor {shortage}")
    first = by_rank[min(by_rank)]
    host, port = first["MASTER_ADDR"], int(first["MASTER_PORT"])
    run_id = {**os.environ, **first}["TORCHELASTIC_RUN_ID"]
    notes = Notes()
    shared = {"TORCHELASTIC_USE_AGENT_STORE": "True", SUPERVISOR: f"{host} {port} {run_id}", VARIABLE: notes.address}

    def is_misused() -> bool:
        """One of several ranks may well start a server of its own."""
        notes.read()
        return bool(source) and len(notes.launchers) >= min(len(by_rank), 2)

    supervisor = Supervisor(options.grace)
    newcomers = Newcomers(
        supervisor, options.command, Member(os.getpid(), host, port, min(by_rank), 0), options.replacements
    )
    supervisor.forward_signals()
    try:
        for rank, own in by_rank.items():
            variables = {**os.environ, **own, **shared}
            newcomers.slots[rank] = Slot(int(variables.get("LOCAL_RANK", 0)), (rank, size))
            supervisor.start(rank, options.command, variables | newcomers.identity(rank, is_new=False))
        from ..torch import store  # only now, so that the ranks import torch at the same time

        bound = listener.getsockname()[0] if listener else ""
        connection: store.Client = store.serve(listener) if listener else store.connect(host, port, options.timeout)
        client = StoreClient(lambda: connection, "outside")
        judge = None
        if bound:
            judge = _start_judging(connection, first_ranks, options, lambda: store.serve(_network.listen(bound)))
            if run_join.secret():
                say(f"more ranks can join with --join {f'[{host}]' if ':' in host else host}:{port}")
        may_leave = bool(options.min_ranks or options.replacements)
        status = _watch(supervisor, newcomers, client, judge, min(by_rank), is_misused, may_leave=may_leave)
        if is_misused():
            say(f"the script starts its own ranks, so each copy of it would be a job. Drop {source}")
            status = 2
        elif judge and status == 0:
            notes.say_if_unused()
        if supervisors > 1:
            # The other supervisors need the store to read the outcome. And after a failing exit, the launcher would cut
            # their grace short.
            seconds = supervisor.grace_period.remaining if status and supervisor.grace_period else 0.0
            seconds = 0.0 if judge and judge.has_lost_a_supervisor else seconds
            client.barrier(_FINISHED, supervisors, seconds + _SECONDS_TO_READ_OUTCOME)
        client.stop()
        _thread_pool.stop()
        return status
    finally:
        supervisor.kill()


def _start_judging(root: Store, first_ranks: Sequence[int], options: Options, serve: Callable[[], object]) -> Judge:
    from ..torch import store

    root.set(elastic_protocol.FIRST_SIZE, str(len(first_ranks)))
    root.set(elastic_protocol.MODE, "on" if options.is_elastic else "off")
    heartbeats = Heartbeats()
    leader = Leader(dict(enumerate(first_ranks)), options.min_ranks or len(first_ranks), heartbeats, serve)
    # A rank that is lost before the elastic function may still be replaced.
    return Judge(first_ranks, 1 if options.replacements else options.min_ranks, store.under, leader, heartbeats)


def _watch(
    supervisor: Supervisor,
    newcomers: Newcomers,
    client: StoreClient,
    judge: Judge | None,
    first_rank: int,
    is_misused: Callable[[], bool],
    *,
    may_leave: bool,
    is_guest: bool = False,
) -> int:
    """Report this supervisor's ranks to the store, until they have ended and the job's outcome is there.

    `may_leave` says that the job can go on without them. A guest, which has joined later, stays only for its own ranks.
    """

    def report_exit(rank: int, status: int, store: Store) -> None:
        enqueue(store, EXITS, f"{rank}:{status}")

    def read_outcome(store: Store) -> str | None:
        if judge is None:
            store.add(f"{POLLS}/{first_rank}", 1)
        elif (status := judge.judge(store, is_signalled=bool(supervisor.ending_signal) or is_ending)) is not None:
            store.compare_set(_OUTCOME, "", str(status))
        return peek(store, _OUTCOME)

    outcome, is_ending, latest = None, False, 0
    patience, contact = Deadline(), Deadline()
    while True:
        is_ending = is_misused()
        for rank, status in supervisor.poll().items():
            if status == -signal.SIGKILL and supervisor.is_overdue:
                say(f"rank {rank} has been killed, since it did not end within the time of --grace")
                status = -(supervisor.ending_signal or signal.SIGKILL)
            newcomers.replace(client, rank, status, is_ending=bool(supervisor.grace_period))
            client.attempt(partial(report_exit, rank, status))
            latest = status or latest
        if supervisor.grace_period:
            for member in [*newcomers.due]:
                del newcomers.due[member]
                client.attempt(partial(report_exit, member, 0))
        if not client.is_stalled:
            newcomers.poll(client)
        if not client.is_stalled:
            outcome = client.attempt(read_outcome) or outcome
        if not client.is_stalled:
            contact = Deadline(SECONDS_OF_ABSENCE)
        if outcome or is_ending or ((client.lost or contact.expired) and not may_leave):
            supervisor.terminate()
        if supervisor.running or not (client.is_stalled or client.lost):
            patience = Deadline(_SECONDS_FOR_A_SLOW_STORE)

        if not supervisor.running:
            if outcome:
                return int(outcome)
            if is_guest and not (newcomers.due or client.lost):
                return _exit_status.as_in_a_shell(latest)
            if supervisor.ending_signal and supervisor.is_overdue:
                return _exit_status.as_in_a_shell(-supervisor.ending_signal)
            if patience.expired or client.lost:
                # Any other status would make the launcher end the ranks that still have the store.
                say(f"the store on rank 0's host cannot be reached, so rank {first_rank} has left the job")
                return 0 if may_leave and not (judge or newcomers.has_started) else 1
        time.sleep(_SECONDS_BETWEEN_POLLS / (10 if judge and judge.leader.is_busy else 1))
