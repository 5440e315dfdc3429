"""The `rankgroup` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from .._communicator import trace_files, trace_report
from .._communicator.trace_report import report
from .._errors import printable
from . import doctor, launchers, status
from . import run as run_command
from .horovod_install import VERSION, InstallError, install


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "run":  # the script's own errors must get through
        return run_command.run(arguments)
    try:
        return arguments.run(arguments) or 0
    except (InstallError, OSError) as error:
        print(f"rankgroup {arguments.command}: {error}", file=sys.stderr)
        return 1


def _install_horovod(arguments: argparse.Namespace) -> None:
    install(cache=arguments.cache_dir, jobs=arguments.jobs, rebuild=arguments.rebuild)


def _doctor(arguments: argparse.Namespace) -> int:
    return doctor.run(arguments.launchers, on_gpus=arguments.gpu, as_json=arguments.json)


def _trace(arguments: argparse.Namespace) -> None:
    if not arguments.folder.is_dir():
        raise NotADirectoryError(f"{arguments.folder} is not a folder; pass the one that holds the trace files")
    traces, problems = trace_files.read_folder(arguments.folder)
    for problem in problems:
        print(printable(problem), file=sys.stderr)
    if not traces:
        raise FileNotFoundError(f"no trace in {arguments.folder}; RANKGROUP_TRACE_DIR or dump_trace() writes them")
    runs = trace_report.runs(traces)
    print(*map(printable, report(runs)), sep="\n")
    if arguments.chrome:
        arguments.chrome.write_text(json.dumps(trace_report.timeline(runs)), encoding="utf-8")
        print(f"\nWrote {arguments.chrome}, which Perfetto opens.")
    if arguments.html:
        from .trace_page import page

        arguments.html.write_text(page(runs), encoding="utf-8")
        print(f"\nWrote {arguments.html}, which a browser opens.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rankgroup", description="Tools for the rankgroup library.")
    parser.add_argument("--version", action="version", version=f"rankgroup {version('rankgroup')}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = (
        "run an unchanged torch.distributed or Horovod script with rankgroup's checks, deadlines and shared memory"
    )
    run_command.add_arguments(commands.add_parser("run", help=summary, description=summary, allow_abbrev=False))

    summary = "run two ranks under each launcher; show which work, and how to fix those that do not"
    examine = commands.add_parser("doctor", help=summary, description=summary)
    names = ", ".join(map(str, launchers.ALL))
    examine.add_argument(
        "--launchers", type=_launchers, metavar="NAMES", help=f"only these, separated by commas: {names}"
    )
    examine.add_argument(
        "--gpu",
        action="store_true",
        help="instead, check every operation on this host's GPUs, and time all_reduce_ beside NCCL; under torchrun, "
        "or under --launchers",
    )
    examine.add_argument("--json", action="store_true", help="print JSON, with the output of the jobs that failed")
    examine.set_defaults(run=_doctor)

    summary = f"build Horovod {VERSION} against the installed torch, and install it"
    horovod = commands.add_parser("install-horovod", help=summary, description=summary)
    horovod.add_argument(
        "--cache-dir", type=_path, help="where wheels and logs are kept (default: ~/.cache/rankgroup/horovod)"
    )
    horovod.add_argument("--jobs", type=_positive, help="compilers run at once (default: one a core, up to 8)")
    horovod.add_argument("--rebuild", action="store_true", help="build even if a cached wheel fits")
    horovod.set_defaults(run=_install_horovod)

    summary = "merge the ranks' traces; show where they diverge, and which rank the others wait for most"
    trace = commands.add_parser("trace", help=summary, description=summary)
    trace.add_argument("folder", type=_path, metavar="FOLDER", help="holds the traces, in subfolders too")
    trace.add_argument("--chrome", type=_path, metavar="FILE", help="also write a timeline for Perfetto")
    trace.add_argument("--html", type=_path, metavar="FILE", help="also write a page with the verdict and a timeline")
    trace.set_defaults(run=_trace)

    summary = "show what your running jobs are doing, and which rank holds the others up"
    ask = commands.add_parser("status", help=summary, description=summary)
    ask.add_argument("job", nargs="?", metavar="JOB", help="only the job whose id starts like this")
    ask.add_argument("--stacks", action="store_true", help="add the ranks' Python stacks")
    ask.add_argument("--json", action="store_true", help="print JSON")
    either = ask.add_mutually_exclusive_group()
    either.add_argument("--watch", action="store_true", help="refresh until the job ends")
    either.add_argument("--dump", type=_path, metavar="FOLDER", help="instead, write every rank's trace there")
    ask.set_defaults(run=status.run)
    return parser


def _launchers(text: str) -> list[launchers.Launcher]:
    try:
        return launchers.named(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --option=~/x as it is


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
