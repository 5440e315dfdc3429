"""Telling a failing exit from a good one, which decides whether a rank waits for its peers."""

import subprocess
import sys

import pytest

from ..matrix import ROOT

# The module alone, without the seconds that importing torch takes.
PRELUDE = f"""
import atexit, contextlib, sys, threading, types
sys.modules["base"] = types.ModuleType("base")
sys.modules["base"].__path__ = [{str(ROOT / "adapters")!r}]
from base import _exit_status as exit_status
exit_status.watch_exits()
atexit.register(lambda: print(repr(exit_status.failure())))
"""

PROGRAMS = {
    "pass": (0, "None"),
    "sys.exit()": (0, "None"),
    "sys.exit(0)": (0, "None"),
    "sys.exit(3)": (3, "FailedExit(3)"),
    "def main():\n try: sys.exit('why')\n finally: pass\nmain()": (1, "FailedExit('why')"),
    "with contextlib.suppress(SystemExit): sys.exit(3)": (0, "None"),
    "try: sys.exit(3)\nexcept SystemExit: sys.exit(0)": (0, "None"),
    "try: sys.exit(3)\nexcept SystemExit: raise SystemExit(0)": (0, "None"),
    "try: sys.exit(3)\nexcept SystemExit as error: kept = error": (0, "None"),
    "threading.Thread(target=sys.exit, args=[3]).start()": (0, "None"),
    "exit(3)": (3, "FailedExit(3)"),
    "quit(code=4)": (4, "FailedExit(4)"),
    "exit()": (0, "None"),
    "raise KeyError(1)": (1, "KeyError(1)"),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_exits(program):
    outcome = subprocess.run([sys.executable, "-c", PRELUDE + program], capture_output=True, text=True, timeout=60)
    assert (outcome.returncode, outcome.stdout.strip()) == PROGRAMS[program]
