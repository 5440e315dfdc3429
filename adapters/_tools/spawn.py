"""`spawn`: running a function on new ranks, and getting their results. They are files in a folder of the caller's."""

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .. import _network, _process
from .._arguments import as_integer
from .._errors import BackendUnavailableError, PeerFailedError, PeerTimeoutError, name_ranks
from .._waiting import Deadline, Timeout, to_seconds
from ..torch import store
from . import run_coverage, run_variables
from .supervisor import Supervisor, explain_status

T = TypeVar("T")

_GRACE = 5.0
_SECONDS_BETWEEN_POLLS = 0.02


class Failure(NamedTuple):
    time: float
    rank: int
    traceback: str
    pickled: bytes  # the exception


class RankTracebackError(Exception):
    """The cause of an exception that `spawn` has raised. Its text is the rank's traceback."""


def spawn(
    function: Callable[..., T],
    size: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeout: Timeout | None = None,
) -> list[T]:
    """Call `function(*args, **kwargs)` in `size` new processes on this host, and return their results, by rank.

    They have called `init`. The function may be a lambda, or come from a notebook. The first exception on any rank is
    raised here, with that rank's traceback as its cause. After `timeout` it raises `PeerTimeoutError`. Either way, and
    after Ctrl-C, no process is left.

        spawn(lambda: all_reduce(rank()), 4)    # [6, 6, 6, 6]
    """
    from .spawn_pickling import dumps  # only now, since few programs need cloudpickle

    if not callable(function):
        raise TypeError(f"spawn: the first argument must be a function, got {function!r}")
    if (count := as_integer(size)) is None or count < 1:
        raise (TypeError if count is None else ValueError)(f"spawn: size must be an integer from 1 up, got {size!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"spawn: args must be a tuple, such as (x,), got a {type(args).__name__}")
    if shortage := _process.reserve_descriptors(32 + 8 * count, f"a job of {count} ranks"):
        raise BackendUnavailableError(f"spawn: this process {shortage}.")
    deadline = Deadline() if timeout is None else Deadline(to_seconds(timeout))
    with tempfile.TemporaryDirectory(prefix="rankgroup-spawn-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(dumps((function, tuple(args), dict(kwargs or {}))))
        (folder / "path").write_bytes(pickle.dumps(sys.path))  # a function from a module is sent by its name
        run_coverage.note_own_ranks(count)
        statuses = _run(folder, count, deadline)
        if failures := [pickle.loads(file.read_bytes()) for file in folder.glob("failure*.done")]:
            first: Failure = min(failures)
            raise _exception_of(first) from RankTracebackError(f"on rank {first.rank}:\n{first.traceback}")
        results = [folder / f"result{rank}.done" for rank in range(count)]
        for rank, status in statuses.items():
            if status or not results[rank].exists():
                reason = explain_status(status) if status else "exited before the function had returned"
                raise PeerFailedError(f"spawn: rank {rank} {reason}.", ranks=[rank])
        if missing := [rank for rank in range(count) if rank not in statuses]:
            running = [rank for rank in missing if not results[rank].exists()] or missing
            message = f"spawn timed out after {deadline.seconds:g} s, waiting for {name_ranks(running)}."
            raise PeerTimeoutError(message, missing=running)
        return [pickle.loads(file.read_bytes()) for file in results]


def _run(folder: Path, size: int, deadline: Deadline) -> dict[int, int]:
    """The status of each rank that has ended by the deadline, in that order."""
    server = store.serve(_network.listen(_network.LOOPBACK))
    command = [sys.executable, "-u", "-m", "rankgroup", "run", "-m", f"{__package__}.spawned_rank", str(folder)]
    shared = {"OMP_NUM_THREADS": "1", **os.environ} if size > 1 else os.environ
    supervisor, statuses = Supervisor(_GRACE), dict[int, int]()
    try:
        for rank, own in run_variables.for_one_host(size, server.port).items():
            supervisor.start(rank, command, {**shared, **own, "TORCHELASTIC_USE_AGENT_STORE": "True"})
        while supervisor.running and not deadline.expired:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            statuses |= supervisor.poll()
            if any(statuses.values()) or any(folder.glob("failure*.done")):  # a thread may keep that rank alive
                supervisor.terminate()
        return statuses
    finally:
        supervisor.kill()


def _exception_of(failure: Failure) -> BaseException:
    try:
        error: BaseException = pickle.loads(failure.pickled)
    except Exception:  # as for a class whose constructor needs more than its `args`
        return PeerFailedError(
            f"spawn: rank {failure.rank} raised {failure.traceback.splitlines()[-1]}", ranks=[failure.rank]
        )
    return error
