"""Python imports this at the start of every process below `rankgroup run`, so it keeps to older Pythons' syntax.

It does nothing until the process has imported torch. Then it has rankgroup serve that process too.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

TYPE_CHECKING = False  # importing typing would slow every process
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_FOLDER = os.path.dirname(__file__)


class _Finder:
    """It finds what the others find, and notices when the import has ended. rankgroup itself imports torch."""

    _depth = 0
    _has_covered = False

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name == "horovod" and self._depth == 0 and self._find("torch", None):
            importlib.import_module("torch")  # which decides where Horovod is found
        if name not in ("torch", "rankgroup"):
            return None
        spec = self._find(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                self._depth += 1
                try:
                    execute(module)
                finally:
                    self._depth -= 1
                self._cover()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _find(self, name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(filter(None, (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))), None)

    def _cover(self) -> None:
        is_the_command = "rankgroup" in sys.modules and not hasattr(sys.modules["rankgroup"], "init")
        if self._depth == 0 and not (is_the_command or self._has_covered):
            self._has_covered = True
            if "rankgroup" in sys.modules or self._find("rankgroup", None):  # or this is another environment's Python
                importlib.import_module("rankgroup._tools.run_coverage").cover_descendant()


def _import_the_users_own() -> None:
    sys.path[:] = [each for each in sys.path if os.path.realpath(each) != os.path.realpath(_FOLDER)]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _import_the_users_own()
