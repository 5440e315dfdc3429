"""Horovod's timeline: rank 0's calls from the flight recorder, in the Trace Event format."""

from __future__ import annotations

import atexit
import json
import os
from pathlib import Path

from ..._api.job import Job
from ..._communicator import trace_chrome
from ..._communicator.trace_analysis import Run
from . import session

_recording: list[tuple[Job, Path]] = []  # at most one


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record from now on. Rank 0 writes the file at `stop_timeline`, `shutdown` or exit.

    The rounds of negotiation, which take the place of Horovod's cycles, are shown whatever `mark_cycles` is.
    """
    job = session.require().job
    if job.rank == 0:
        finish()
        path = Path(file_path).expanduser().absolute()
        path.touch()  # fail now, and not after the training
        job.communicators.recorder.start_keeping_all()
        _recording.append((job, path))
        atexit.register(finish)


def stop_timeline() -> None:
    session.require()
    finish()


def start_from_environment() -> None:
    path = os.environ.get("HOROVOD_TIMELINE", "").strip()
    if path and path.upper() != "DYNAMIC":  # which only allows `start_timeline`
        start_timeline(path)


def finish() -> None:
    if _recording:
        job, path = _recording.pop()
        atexit.unregister(finish)
        if not job.is_forked:
            trace = job.communicators.recorder.stop_keeping_all()
            path.write_text(json.dumps(trace_chrome.timeline([Run([trace])])["traceEvents"]))
