"""Running the script in this process, as one rank."""

import atexit
import builtins
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import _exit_status
from .._api import current
from .._membership.launcher import Launch, is_supervised, is_torchrun_worker
from .._waiting import DEFAULT_TIMEOUT
from . import run_coverage, run_notes, run_variables
from .run_options import RankOptions

_OF_TORCHRUN = run_variables.for_one_host(1, 0)[0].keys()


def prepare(launch: Launch, options: RankOptions) -> None:
    if is_torchrun_worker():
        os.environ.update({} if is_supervised(launch) else run_variables.of_horovodrun_under_torchrun())
    elif launch.size > 1 or launch.launcher not in ("python", "srun"):  # or it may start its own, as in `srun --pty`
        own, listener = run_variables.agree(launch, options.timeout or DEFAULT_TIMEOUT)
        os.environ.update(own)
        if listener:
            listener.close()  # `init_process_group` takes over the port
    os.environ.pop("RANKGROUP_BACKEND", None)  # the job now looks like torchrun's, where only torch can work
    run_coverage.cover_rank(options)


def run_program(words: Sequence[str], *, is_module: bool) -> None:
    """Not through `runpy`, which takes `__main__` away before the program's threads and exit handlers have run."""
    main, code = _load_module(words[0]) if is_module else _load_script(words[0])
    vars(main).update(__name__="__main__", __builtins__=builtins)
    sys.argv[:] = [str(main.__file__) if is_module else words[0], *words[1:]]
    sys.modules["__main__"] = main
    at_exit = _watch_for_use()
    try:
        exec(code, vars(main))
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            atexit.unregister(at_exit)
        if isinstance(error, KeyError) and not is_torchrun_worker() and str(error).strip("'") in _OF_TORCHRUN:
            atexit.register(run_notes.say, f"without a launcher, {error} is not set. To run as a job of one, pass -n 1")
        current.abort_mpi_after(_exit_status.record_uncaught(error) if isinstance(error, SystemExit) else error)
        raise


def _watch_for_use() -> Callable[[], None]:
    """Unless a supervisor does. Returns the exit handler, which runs after the script's own."""
    pid, notes = os.getpid(), None
    if run_notes.VARIABLE not in os.environ and os.environ.get("RANK", "0") == "0":
        notes = run_notes.Notes()
        os.environ[run_notes.VARIABLE] = notes.address
    return atexit.register(lambda: notes.say_if_unused() if notes and os.getpid() == pid else None)


def _load_script(path: str) -> tuple[ModuleType, Any]:
    main = ModuleType("__main__")
    main.__file__ = os.path.abspath(path)
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    return main, compile(Path(path).read_bytes(), main.__file__, "exec", dont_inherit=True)


def _load_module(name: str) -> tuple[ModuleType, Any]:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None:
        raise SystemExit(f"rankgroup run: there is no module named {name!r}, or it is a package without __main__")
    loader: Any = spec.loader
    return importlib.util.module_from_spec(spec), loader.get_code(spec.name)
