"""The command's arguments, and its choice between starting ranks and being one. It imports torch only after that."""

import argparse
import importlib
import importlib.util
import math
import os
import sys
from pathlib import Path
from typing import NoReturn

from .._errors import BackendUnavailableError
from .._membership.launcher import detect
from .._waiting import DEFAULT_TIMEOUT
from . import run_supervised
from .supervisor import GRACE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rankgroup run [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-n", metavar="N", help="start N ranks on this host; leave it out inside another launcher")
    parser.add_argument("--min-ranks", metavar="K", help="let the job go on, by Group.recover, while K ranks live")
    parser.add_argument("--grace", metavar="SECONDS", help=f"for the ranks to end, before they are killed ({GRACE:g})")
    parser.add_argument("--strict", action="store_true", help="require a reduction's members to call it from one line")
    parser.add_argument("--observe", action="store_true", help="leave dist.* calls to Gloo, and only diagnose them")
    parser.add_argument("--timeout", metavar="SECONDS", help="for every call, in place of the script's own timeouts")
    parser.add_argument("--trace-dir", metavar="FOLDER", help="where every rank writes its trace after a failure")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    size, min_ranks = _read_count(arguments.n, "-n"), _read_count(arguments.min_ranks, "--min-ranks")
    timeout, grace = _read_seconds(arguments.timeout, "--timeout"), _read_seconds(arguments.grace, "--grace")
    is_module = arguments.module is not None
    words = [*(arguments.module or ()), *arguments.script]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        _refuse("name a script, or a module with -m")
    words[0] = words[0] if is_module else os.path.expanduser(words[0])
    _check_program(words[0], is_module=is_module)
    if arguments.trace_dir:
        os.environ["RANKGROUP_TRACE_DIR"] = str(Path(arguments.trace_dir).expanduser().absolute())
    try:
        launch = detect()
    except BackendUnavailableError as error:
        _refuse(str(error))

    if size and launch.size not in (1, size):
        _refuse(f"-n is {size}, but {launch.launcher} has already started {launch.size} ranks; leave -n out")
    size = size if launch.size == 1 else None  # now, the number that this command starts
    if size and size > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does, but without its notice
    passed_on = {
        "--strict": arguments.strict,
        "--observe": arguments.observe,
        f"--timeout={timeout}": timeout,
        "-m": is_module,
    }
    options = [option for option, is_given in passed_on.items() if is_given]
    one_rank = [sys.executable, "-u", "-m", "rankgroup", "run", *options, *words]

    supervision = run_supervised.Options(
        one_rank, min_ranks, GRACE if grace is None else grace, timeout or DEFAULT_TIMEOUT
    )
    if min_ranks:
        _check_supervision(min_ranks, size or (launch.size if launch.tells_size else min_ranks))
    if size:
        return run_supervised.run_on_this_host(size, supervision)
    if min_ranks:
        return run_supervised.run_inside(launch, supervision)

    package = sys.modules[__name__.partition(".")[0]]
    if not hasattr(package, "init"):  # the command's entry point has skipped the package's own code
        importlib.reload(package)
    from . import run_rank

    run_rank.prepare(launch, strict=arguments.strict, observe=arguments.observe, timeout=timeout)
    run_rank.run_program(words, is_module=is_module)
    return 0


def _read_count(text: str | None, option: str) -> int | None:
    if text is not None and not (text.strip().isdecimal() and int(text) > 0):
        _refuse(f"{option} must be a number of ranks from 1 up, got {text!r}")
    return None if text is None else int(text)


def _check_supervision(min_ranks: int, size: int) -> None:
    if min_ranks > size:
        hint = "; pass -n" if size == 1 else ""
        _refuse(f"--min-ranks is {min_ranks}, but the job has only {size}{hint}")
    if (backend := os.environ.get("RANKGROUP_BACKEND", "").strip()).lower() not in ("", "torch"):
        _refuse(f"--min-ranks needs the torch backend, but RANKGROUP_BACKEND is {backend!r}; unset it")


def _read_seconds(text: str | None, option: str) -> float | None:
    try:
        seconds = None if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if seconds is not None and not (seconds > 0 or (seconds == 0 and option == "--grace")):
        _refuse(f"{option} must be a positive number of seconds, or inf, got {text!r}")
    return seconds


def _check_program(name: str, *, is_module: bool) -> None:
    if is_module:
        sys.path[0] = os.getcwd()
        # Only its top package, since finding a submodule would run the packages above it.
        if not name.partition(".")[0] or importlib.util.find_spec(name.partition(".")[0]) is None:
            _refuse(f"there is no module named {name!r}")
    elif not os.path.isfile(name):
        hint = "; leave out the word python" if Path(name).name.startswith("python") else ""
        _refuse(f"there is no script {name!r}{hint}")


def _refuse(problem: str) -> NoReturn:
    print(f"rankgroup run: {problem}", file=sys.stderr)
    raise SystemExit(2)
