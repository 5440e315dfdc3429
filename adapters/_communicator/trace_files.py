"""The trace file. Users keep these, so every version that was ever written must stay readable."""

import json
import os
import secrets
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict

from .._errors import MalformedError, convert, read_json

FORMAT = "rankgroup-trace"
VERSION = 1

STOCK = "stock"
"""The generation of a call that has been passed on to a stock backend."""

REDUCTIONS = frozenset(["all_reduce", "all_reduce_", "reduce", "reduce_scatter"])

State: TypeAlias = Literal["queued", "running", "completed", "refused", "mismatched", "timed out", "failed", "broken"]


class Leaf(TypedDict):
    kind: str
    dtype: str
    shape: list[int]


class _Additions(TypedDict, total=False):
    """Fields that the first release did not write."""

    awaited: float | None  # when the program began to wait for the call


class Record(_Additions):
    """One call. Ranks are world ranks, and times are seconds since the epoch."""

    group: str
    making: str | None  # the group's generation, under its name in format 1; numbers restart with each
    number: int  # 0 if it has none: it is queued, or only creates the group
    ranks: list[int]
    operation: str
    arguments: dict[str, str]
    leaves: list[Leaf]  # the first few
    leaf_count: int
    file: str
    line: int
    state: State
    called: float
    began: float | None
    met: float | None  # when all members were known to have arrived
    ended: float | None


class Trace(TypedDict):
    format: str
    version: int
    job: str
    backend: str
    host: str
    rank: int
    job_ranks: list[int]
    written: float
    line: str  # where the main thread was then
    calls: list[Record]


def write(trace: Trace, folder: Path) -> Path:
    """Readers see the old file or the new one, never a part."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rank{trace['job_ranks'][trace['rank']]}-{trace['job']}.json"
    partial = folder / f".{path.name}.{secrets.token_hex(4)}"
    try:
        partial.write_text(json.dumps(trace), encoding="utf-8")
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def read(path: Path) -> Trace:
    """Raises `MalformedError` or `OSError`."""
    with path.open("rb") as file:
        start = file.read(64)
        if not start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):  # avoids reading a checkpoint
            raise MalformedError("it is not a rankgroup trace" if start else "it is empty")
        trace: Trace = read_json(start + file.read(), dict[str, Any], "it is cut short or damaged: it")
    if trace.get("format") != FORMAT:
        raise MalformedError("it is not a rankgroup trace")
    convert(trace.get("version"), int, "its version")
    if trace["version"] > VERSION:
        raise MalformedError(f"it has format version {trace['version']}, which needs a newer rankgroup")
    convert(trace, Trace, "it")
    times = [t or 0 for call in trace["calls"] for t in (call["called"], call["began"], call["met"], call["ended"])]
    times += [call.get("awaited") or 0 for call in trace["calls"]]
    if not all(0 <= moment < 1e12 for moment in (trace["written"], *times)):
        raise MalformedError("its times are not times")
    world = range(len(trace["job_ranks"]))
    for ranks in ([trace["rank"]], *(call["ranks"] for call in trace["calls"])):
        if trace["rank"] not in ranks or not all(rank in world for rank in ranks):
            raise MalformedError("its ranks do not fit its job")
    return trace


def read_folder(folder: Path) -> tuple[list[Trace], list[str]]:
    """The traces in a folder and its subfolders, and a line for each file that was passed over."""
    found: dict[tuple[Any, ...], Trace] = {}
    problems = []
    for path in sorted(folder.rglob("*")):
        if path.is_dir() or path.name.startswith("."):
            continue
        try:
            if not path.is_file():
                raise MalformedError("it is not a regular file")
            trace = read(path)
        except (MalformedError, OSError) as error:
            problems.append(f"Skipped {path.relative_to(folder)}: {error}.")
            continue
        identity = (trace["job"], *trace["job_ranks"], trace["rank"])
        found[identity] = max(found.get(identity, trace), trace, key=lambda each: each["written"])
    return list(found.values()), problems
