"""Launch the benchmarks, and print their tables."""

import argparse
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from rankgroup._tools.launchers import Launcher, named
from tests.matrix import NATURAL
from tests.whole_jobs import run

from . import elastic, growth, hosts, observing, plot, ranks, recovery, start_up
from .job import SUITES
from .measuring import Row

# These need no launcher.
ALONE = {
    "import": start_up.report,
    "launching": start_up.launching,
    "observed_call": observing.report,
    "counts": growth.counts,
    "groups": growth.groups,
    "ranks": ranks.report,
    "recovery": recovery.report,
    "elastic": elastic.report,
}
AS_ROOT = {"hosts": hosts.report}  # only if named
# On 2 ranks, in several jobs.
REPEATED = ["all_reduce", "fastest_rivals", "sweeps", "workloads", "redistribution", "horovod_api"]
REPEATED += ["training", "language_models", "observed_training"]
SHARED_ONLY = ["fastest_rivals", "limits", "sweeps", "half_precision", "watching"]
ROUTES = {"on": "through shared memory", "off": "on the backend"}

Results = dict[str, list[Row]]


def measure(launcher: Launcher, size: int, suites: list[str], sharing: str) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.json")
        command = launcher.command(size, "-m", "benchmarks.job", file, *suites)
        outcome = run(command, launcher.environment(RANKGROUP_SHARED_MEMORY=sharing), timeout=1200)
        if outcome.status:
            raise SystemExit(outcome.output)
        return {name: [Row(*row) for row in rows] for name, rows in json.loads(file.read_text()).items()}


def cell(rows: list[Row]) -> str:
    """The median of one row's runs, with their range if there are several."""
    if not rows:
        return ""
    ratios, ours = sorted(row.ours / row.theirs for row in rows), statistics.median(row.ours for row in rows)
    ratio = statistics.median(ratios)
    if rows[0].work.startswith("Python calls"):
        return f"{ours:.0f}"
    if rows[0].work.startswith(("memory", "an idle")):
        return f"{ratio:.0%}"
    spread = f" [{show_ratio(ratios[0])} to {show_ratio(ratios[-1])}]" if len(rows) > 1 else ""
    return f"{show_ratio(ratio)}{spread} ({f'{ours * 1e3:.1f} ms' if ours >= 1e-3 else f'{ours * 1e6:.3g} µs'})"


def show_ratio(ratio: float) -> str:
    return f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:.2f}"


def table(by_launcher: dict[Launcher, list[Results]], suites: list[str]) -> str:
    lines = [["Work", "Beside", *map(str, by_launcher)], ["---"] * (2 + len(by_launcher))]
    for suite in suites:
        columns = [[row for run in runs for row in run.get(suite, ())] for runs in by_launcher.values()]
        for key in dict.fromkeys(row[:2] for column in columns for row in column):
            lines.append([*key, *(cell([row for row in column if row[:2] == key]) for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def median_rows(runs: list[Results]) -> list[Row]:
    """For each size of `all_reduce_`, the run with the median ratio."""
    by_size = zip(*(run["all_reduce"][:-1] for run in runs), strict=True)
    return [sorted(rows, key=lambda row: row.ours / row.theirs)[len(rows) // 2] for rows in by_size]


def compare(options: argparse.Namespace, suites: list[str], size: int, sharing: str) -> None:
    launchers = named(options.launchers)
    by_launcher = {launcher: [measure(launcher, size, suites, sharing)] for launcher in launchers}
    repeated = [name for name in suites if name in REPEATED and size == 2]
    for _, launcher in itertools.product(range(options.runs - 1 if repeated else 0), launchers):
        by_launcher[launcher].append(measure(launcher, size, repeated, sharing))
    title = f"{size} ranks, {ROUTES[sharing]}: our time over the rival's, and our time"
    print(f"\n{title}\n\n{table(by_launcher, suites)}", flush=True)
    if options.plot and size == 2 and {"all_reduce", "limits"} <= set(suites):
        panels = {str(launcher): median_rows(runs) + runs[0]["limits"] for launcher, runs in by_launcher.items()}
        plot.draw(panels, options.plot)


def main() -> None:
    known = [*SUITES, *ALONE, *AS_ROOT]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(known)}; the last only if named")
    parser.add_argument("--launchers", default=",".join(NATURAL), help="default: %(default)s")
    parser.add_argument("--ranks", default="2,4", help="default: %(default)s")
    parser.add_argument("--shared-memory", choices=ROUTES, help="default: both")
    parser.add_argument("--runs", type=int, default=5, help=f"of {', '.join(REPEATED)}; default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw all_reduce and limits on 2 ranks")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(known):
        parser.error(f"no such suite: {', '.join(unknown)}")
    chosen = options.suites or [*SUITES, *ALONE]
    for name, report in (ALONE | AS_ROOT).items():
        if name in chosen:
            print(f"\n{report()}", flush=True)
    for sharing in [options.shared_memory] if options.shared_memory else ROUTES:
        suites = [name for name in SUITES if name in chosen and (sharing == "on" or name not in SHARED_ONLY)]
        for size in map(int, options.ranks.split(",") if suites else ()):
            compare(options, suites, size, sharing)


main()
