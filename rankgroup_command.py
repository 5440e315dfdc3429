"""The entry point of the `rankgroup` command.

It lies outside the package because `rankgroup/__init__.py` imports torch, which takes seconds and which most
subcommands do not need. So it makes the package's submodules importable without running that file.
"""

import importlib
import importlib.util
import sys


def main() -> int:
    spec = importlib.util.find_spec("rankgroup")
    assert spec is not None
    sys.modules.setdefault("rankgroup", importlib.util.module_from_spec(spec))
    status: int = importlib.import_module("rankgroup._tools.cli").main()
    return status
