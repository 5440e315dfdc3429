"""Running the script in this process, as one rank."""

import builtins
import importlib.util
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import _exit_status, _process
from .._api import current, settings
from .._call_site import PACKAGE
from .._membership.launcher import Launch, is_supervised, is_torchrun_worker
from .._waiting import DEFAULT_TIMEOUT
from ..torch import bootstrap, private
from . import run_variables


def prepare(launch: Launch, *, strict: bool, observe: bool, timeout: float | None) -> None:
    if strict:
        settings.overrides["checks"] = "strict"
    if observe:
        settings.overrides["observes"] = True
        _process.delay_aborts()  # Gloo aborts the process if a peer's tensor is larger, and that has to be explained
    if timeout:
        settings.overrides.update(timeout=timeout, is_timeout_given=True)
    if not is_torchrun_worker():
        own, listener = run_variables.agree(launch, timeout or DEFAULT_TIMEOUT)
        os.environ.update(own)
        if listener:
            listener.close()  # `init_process_group` takes over the port
    elif not is_supervised(launch):
        os.environ.update(run_variables.of_horovodrun_under_torchrun())
    os.environ.pop("RANKGROUP_BACKEND", None)  # the job now looks like torchrun's, where only torch can work
    private.redirect_backends(current.may_serve_torch)
    if os.environ.get("GROUP_WORLD_SIZE") == "1":
        private.redirect_stores(partial(bootstrap.open_on_loopback, dict(os.environ)))
    sys.path.insert(1, os.path.join(PACKAGE, "integrations", "stand_in"))  # `import horovod.torch` now finds ours


def run_program(words: Sequence[str], *, is_module: bool) -> None:
    """Not through `runpy`, which takes `__main__` away before the program's threads and exit handlers have run."""
    main, code = _load_module(words[0]) if is_module else _load_script(words[0])
    vars(main).update(__name__="__main__", __builtins__=builtins)
    sys.argv[:] = [str(main.__file__) if is_module else words[0], *words[1:]]
    sys.modules["__main__"] = main
    try:
        exec(code, vars(main))
    except BaseException as error:
        current.abort_mpi_after(_exit_status.record_uncaught(error) if isinstance(error, SystemExit) else error)
        raise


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
