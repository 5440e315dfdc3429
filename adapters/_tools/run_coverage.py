"""Having rankgroup serve the groups of this process, and of every Python process that it starts.

A forked child inherits that. Any other imports `startup_hook/sitecustomize.py`, and reads the options from a variable.
"""

import json
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from .. import _network, _process
from .._api import current, job, settings
from .._call_site import PACKAGE
from .._membership.launcher import detect, is_torchrun_worker
from ..torch import bootstrap, private
from . import run_variables
from .run_notes import note
from .run_options import RankOptions

_VARIABLE = "_RANKGROUP_RUN"
STAND_IN = os.path.join(PACKAGE, "integrations", "stand_in")
_STARTUP_HOOK = os.path.join(PACKAGE, "_tools", "startup_hook")


class _Rank(NamedTuple):
    """The process in which the command has run the script."""

    pid: int
    rank: int
    size: int
    options: Sequence[Any]  # a `RankOptions`

    def note_job(self, rank: int, size: int) -> None:
        """This process is about to be that rank. A child may be so in the script's place, as under a wrapper."""
        is_another_job = size > 1 and (rank, size) != (self.rank, self.size)
        note("joins" if self.pid == _process.pid else "starts ranks" if is_another_job else "uses", self.rank)


def cover_rank(options: RankOptions) -> None:
    if text := os.environ.get(_VARIABLE):  # an outer command's options hold here too
        outer = _Rank(*json.loads(text)).options
        options = RankOptions._make(own or inherited for own, inherited in zip(options, outer, strict=True))
    own = _Rank(os.getpid(), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), options)
    os.environ[_VARIABLE] = json.dumps(own)
    if _STARTUP_HOOK not in (paths := os.environ.get("PYTHONPATH", "")).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP_HOOK, paths]))
    _cover(own)
    sys.path.insert(1, STAND_IN)  # `import horovod.torch` now finds ours
    if not is_torchrun_worker():
        private.before_env_rendezvous(lambda url: _run_alone(url) if own.pid == _process.pid else None)


def cover_descendant() -> None:
    if text := os.environ.get(_VARIABLE):
        _cover(_Rank(*json.loads(text)))
        if STAND_IN not in sys.path:  # the real Horovod comes first under its own launcher, which also imports it
            sys.path.insert(1 if is_torchrun_worker() else len(sys.path), STAND_IN)


def note_own_ranks(size: int) -> None:
    """For `spawn`."""
    if text := os.environ.get(_VARIABLE):
        note("starts ranks" if size > 1 else "uses", _Rank(*json.loads(text)).rank)


def _cover(own: _Rank) -> None:
    options = RankOptions(*own.options)
    settings.overrides.update(options.overrides())
    if options.report:
        from . import run_report

        job.on_watched[:] = [run_report.report_at_end]
    if options.check_replicas:
        from . import run_replicas

        run_replicas.check_every(options.check_replicas)
    if options.observe:
        _process.delay_aborts()  # Gloo aborts the process if a peer's tensor is larger, and that has to be explained
    launched = dict(os.environ) if os.environ.get("GROUP_WORLD_SIZE") == "1" else None

    def open_store(host: str, port: int, rank: int, size: int, timeout: timedelta) -> Any:
        own.note_job(rank, size)  # before the ranks wait for each other
        return bootstrap.open_on_loopback(launched, host, port, rank, size, timeout)

    job.on_start[:] = [own.note_job]
    private.redirect_backends(current.may_serve_torch)
    private.redirect_stores(open_store)


def _run_alone(url: str) -> None:
    """Without a launcher, the script may start ranks itself. It is a job of one only if it asks to be a rank."""
    (size,) = parse_qs(urlsplit(url).query).get("world_size", [os.environ.get("WORLD_SIZE", "1")])
    if size.strip() == "1" and detect().size == 1:
        with _network.listen(_network.LOOPBACK) as probe:
            variables = run_variables.for_one_host(1, probe.getsockname()[1])[0]
        os.environ.update({**variables, **os.environ})
