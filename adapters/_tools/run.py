"""The command's arguments, and its choice between starting ranks and being one. It imports torch only after that."""

import argparse
import importlib
import importlib.util
import math
import os
import sys
from pathlib import Path

from .._errors import Error
from .._membership.launcher import detect
from .._waiting import DEFAULT_TIMEOUT
from . import run_size, run_supervised
from .run_notes import say
from .run_options import RankOptions
from .run_size import Setting, UsageError
from .supervisor import GRACE

_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch", "deepspeed.launcher.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rankgroup run [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.epilog = "With another of torchrun's options, such as --rdzv-endpoint, torchrun starts the ranks."
    run_size.add_arguments(parser)
    parser.add_argument("--min-ranks", metavar="K", help="let the job go on while K ranks live")
    parser.add_argument("--replace", metavar="N", help="start up to N lost ranks of an elastic function again")
    parser.add_argument(
        "--join", metavar="HOST:PORT", help="add the ranks to a running job with the same RANKGROUP_SECRET"
    )
    parser.add_argument("--grace", metavar="SECONDS", help=f"for the ranks to end, before they are killed ({GRACE:g})")
    parser.add_argument("--strict", action="store_true", help="require a reduction's members to call it from one line")
    parser.add_argument("--observe", action="store_true", help="leave dist.* calls to Gloo, and only diagnose them")
    parser.add_argument("--timeout", metavar="SECONDS", help="for every call, in place of the script's own timeouts")
    parser.add_argument("--trace-dir", metavar="FOLDER", help="where every rank writes its trace after a failure")
    parser.add_argument("--warn-after", metavar="SECONDS", help="warn of a call that has waited this long (60)")
    parser.add_argument("--report", action="store_true", help="at the end, print who has waited for whom, and where")
    parser.add_argument(
        "--check-replicas", metavar="N", help="compare the ranks' parameters after every Nth optimizer step"
    )
    parser.add_argument(
        "-u", action="store_true", help=argparse.SUPPRESS
    )  # for tools that take this command for Python
    parser.add_argument("-m", "--module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    is_module = arguments.module is not None
    words = [*(arguments.module or ()), *arguments.script]
    words = words[1:] if words[:1] == ["--"] else words
    try:
        timeout = _read_seconds(arguments.timeout, "--timeout")
        if not words:
            raise UsageError("name a script, or a module with -m")
        words[0] = words[0] if is_module else os.path.expanduser(words[0])
        _check_program(words[0], is_module=is_module)
        if arguments.trace_dir:
            os.environ["RANKGROUP_TRACE_DIR"] = str(Path(arguments.trace_dir).expanduser().absolute())
        if patience := _read_seconds(arguments.warn_after, "--warn-after"):
            os.environ["RANKGROUP_WARN_AFTER"] = str(patience)
        steps = (
            None if arguments.check_replicas is None else Setting(arguments.check_replicas.strip(), "--check-replicas")
        )
        every = steps.number(1, "a number of steps from 1 up") if steps else None
        for_ranks = RankOptions(arguments.strict, arguments.observe, timeout, arguments.report, every)
        if (status := _start_ranks(arguments, for_ranks, ["-m"] * is_module + words)) is not None:
            return status
    except (UsageError, Error) as error:
        say(str(error).removeprefix("init: ").removeprefix("init "))
        return 2

    package = sys.modules[__name__.partition(".")[0]]
    if not hasattr(package, "init"):  # the command's entry point has skipped the package's own code
        importlib.reload(package)
    from . import run_rank

    run_rank.prepare(detect(), for_ranks)
    run_rank.run_program(words, is_module=is_module)
    return 0


def _start_ranks(arguments: argparse.Namespace, for_ranks: RankOptions, program: list[str]) -> int | None:
    """Returns their exit status, or None if this process is a rank itself."""
    least = None if arguments.min_ranks is None else Setting(arguments.min_ranks.strip(), "--min-ranks")
    min_ranks = least.number(1, "a number of ranks from 1 up") if least else None
    grace = _read_seconds(arguments.grace, "--grace")
    most = None if arguments.replace is None else Setting(arguments.replace.strip(), "--replace")
    replacements = most.number(0, "a number of ranks from 0 up") if most else 0
    as_rank, timeout = ["-m", "rankgroup", "run", *for_ranks.words()], for_ranks.timeout
    command = [sys.executable, "-u", *as_rank, *program]
    seconds = GRACE if grace is None else grace
    options = run_supervised.Options(command, min_ranks, seconds, timeout or DEFAULT_TIMEOUT, replacements)
    if arguments.join is not None:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        return run_supervised.join(arguments.join, run_size.count_for_joining(arguments), options)
    if for_torchrun := run_size.for_torchrun(arguments):
        if grace is not None and not (min_ranks or replacements):
            raise UsageError("--grace is not for torchrun, which starts the ranks when its own options are given")
        supervising = {"--min-ranks": min_ranks, "--replace": replacements}
        if given := [f"{option}={value}" for option, value in supervising.items() if value]:
            as_rank += [*given, f"--grace={seconds}"]
        os.execv(sys.executable, [sys.executable, *for_torchrun, *as_rank, *program])

    size = run_size.read(arguments)
    if not (size.ranks or min_ranks or replacements):
        return None
    if size.source and program[0] == "-m" and program[1].startswith(_LAUNCHERS):
        raise UsageError(f"{program[1]} starts ranks itself; drop {size.source}")
    if min_ranks and (backend := os.environ.get("RANKGROUP_BACKEND", "").strip()).lower() not in ("", "torch"):
        raise UsageError(f"--min-ranks needs the torch backend, but RANKGROUP_BACKEND is {backend!r}; unset it")
    if size.ranks and size.ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does, but without its notice
    return run_supervised.run(size, options)


def _read_seconds(text: str | None, option: str) -> float | None:
    try:
        seconds = None if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if seconds is not None and not (seconds > 0 or (seconds == 0 and option == "--grace")):
        raise UsageError(f"{option} must be a positive number of seconds, or inf, got {text!r}")
    return seconds


def _check_program(name: str, *, is_module: bool) -> None:
    if is_module:
        if name.startswith("-"):
            raise UsageError(f"-m must be followed by the module, got {name}; put -m after the other options")
        sys.path[0] = os.getcwd()
        # Only its top package, since finding a submodule would run the packages above it.
        if not name.partition(".")[0] or importlib.util.find_spec(name.partition(".")[0]) is None:
            raise UsageError(f"there is no module named {name!r}")
    elif not os.path.isfile(name):
        hint = "; leave out the word python" if Path(name).name.startswith("python") else ""
        raise UsageError(f"there is no script {name!r}{hint}")
