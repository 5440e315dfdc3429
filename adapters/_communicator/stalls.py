"""The warning about a call that has waited for long, and goes on waiting.

One late rank stalls many ranks, in many calls. So the store holds the call that the latest warning was about, and
there is no other warning for as long as that call waits.
"""

import json
import math
import os
from functools import partial

from .._errors import log, name_ranks
from .._membership.control_plane import ControlPlane
from .._membership.records import Activity
from .._membership.store import Store
from . import wait_graph

VARIABLE = "RANKGROUP_WARN_AFTER"

SECONDS_TO_WARN = 3.0
"""At most. A call whose deadline is nearer than that leaves the diagnosis to its timeout."""

_KEY = "stall"


def read_patience() -> float:
    """The seconds after which a call draws the warning."""
    text = os.environ.get(VARIABLE, "").strip() or "60"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{VARIABLE} must be a positive number of seconds, or inf, got {text!r}")
    return seconds


def warn(control: ControlPlane, call: Activity, seconds: float, *, is_running: bool, occasion: int = 0) -> None:
    """Unless another rank does. Without `is_running`, the call may have ended on a stock backend.

    `occasion` tells the uses of one of Horovod's names apart.
    """
    if not _is_first(control, call, occasion):
        return
    reports = wait_graph.collect(control.agent, call["members"])
    missing = [rank for rank in wait_graph.missing_from(call, reports) if rank != control.rank]
    if not is_running:
        gone = control.status.departures(missing)
        missing = [rank for rank in missing if rank not in gone]
    if control.client.is_stalled:
        holder = "" if control.status.host is None else f", which rank {control.status.host} holds,"
        reason = f": the store{holder} does not answer, so no other rank can be asked."
    elif missing:
        where = wait_graph.explain_absence(
            wait_graph.with_awaited(missing, reports), reports, control.status.silence_message
        )
        reason = f" for {name_ranks(missing)}, and goes on waiting: {where}."
        if cycle := wait_graph.find_deadlock(control.rank, reports):
            reason += f" {wait_graph.explain_deadlock(cycle)}"
    elif is_running:
        reason = ", and goes on waiting: every member has arrived, but the data is still on its way."
    else:
        return
    log.warning("rankgroup: %s, at %s, has waited %.0f s%s", call["title"], call["site"], seconds, reason)


def _is_first(control: ControlPlane, call: Activity, occasion: int) -> bool:
    def replace(expected: str, store: Store) -> str:
        return store.compare_set(_KEY, expected, own).decode()

    own, latest = json.dumps([control.rank, occasion, call["sequence"], call["number"]]), ""
    while (found := control.client.attempt(partial(replace, latest))) != own:
        if found is None:  # nothing can be agreed
            return control.rank == min({*call["members"]} - {control.status.host}, default=control.rank)
        latest, (rank, its_occasion, *about) = found, json.loads(found)
        if about == [call["sequence"], call["number"]]:
            if its_occasion == occasion:
                return False
            continue
        report = wait_graph.collect(control.agent, [rank])[rank]
        if report and any([each["sequence"], each["number"]] == about for each in report["calls"]):
            return False
    return True
