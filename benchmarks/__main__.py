"""Launch the benchmarks, and print their tables."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from rankgroup._launching.launchers import Launcher, named
from tests.matrix import NATURAL
from tests.whole_jobs import run

from . import growth, plot, start_up
from .job import SUITES
from .measuring import Row

ALONE = {"import": start_up.report, "counts": growth.counts, "groups": growth.groups}  # these need no launcher

Results = dict[str, list[Row]]


def measure(launcher: Launcher, size: int, suites: list[str]) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.json")
        outcome = run(
            launcher.command(size, "-m", "benchmarks.job", file, *suites), launcher.environment(), timeout=900
        )
        if outcome.status:
            raise SystemExit(outcome.output)
        results = {name: [Row(*row) for row in rows] for name, rows in json.loads(file.read_text()).items()}
    if rows := results.get("all_reduce"):
        means = (statistics.geometric_mean(column) for column in list(zip(*rows, strict=True))[2:])
        rows.append(Row("`all_reduce_`, geometric mean", rows[0].beside, *means))
    return results


def cell(row: Row | None) -> str:
    if row is None:
        return ""
    if row.work.startswith(("memory", "an idle")):
        return f"{row.ours / row.theirs:.0%}"
    time = f"{row.ours * 1e3:.1f} ms" if row.ours >= 1e-3 else f"{row.ours * 1e6:.0f} µs"
    return f"{row.ours / row.theirs:.2g} ({time})" if row.ours < row.theirs else f"{row.ours / row.theirs:.2f} ({time})"


def table(by_launcher: dict[Launcher, Results], suites: list[str]) -> str:
    lines = [["Work", "Beside", *map(str, by_launcher)], ["---"] * (2 + len(by_launcher))]
    for suite in suites:
        columns = [{row[:2]: row for row in results[suite]} for results in by_launcher.values()]
        for key in dict.fromkeys(key for column in columns for key in column):
            lines.append([*key, *(cell(column.get(key)) for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join([*SUITES, *ALONE]))
    parser.add_argument("--launchers", default=",".join(NATURAL), help="default: %(default)s")
    parser.add_argument("--ranks", default="2,4", help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw all_reduce_ on 2 ranks, time against size")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, *ALONE}:
        parser.error(f"no such suite: {', '.join(unknown)}")
    for name, report in ALONE.items():
        if name in options.suites or not options.suites:
            print(f"\n{report()}", flush=True)
    suites = [name for name in SUITES if name in options.suites or not options.suites]
    launchers = named(options.launchers)
    for size in map(int, options.ranks.split(",") if suites else ()):
        by_launcher = {launcher: measure(launcher, size, suites) for launcher in launchers}
        print(f"\n{size} ranks: our time over the rival's, and our time\n\n{table(by_launcher, suites)}", flush=True)
        if options.plot and size == 2 and "all_reduce" in suites:
            plot.draw(
                {str(launcher): results["all_reduce"][:-1] for launcher, results in by_launcher.items()}, options.plot
            )


main()
