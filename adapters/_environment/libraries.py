"""Which optional libraries are there. What `rankgroup run` imports under the name `horovod` does not count."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec

from .._errors.call_site import PACKAGE


def is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return spec is not None and not _is_ours(spec)


def is_imported(module: str) -> bool:
    found = sys.modules.get(module)
    return found is not None and not _is_ours(found.__spec__)


def _is_ours(spec: ModuleSpec | None) -> bool:
    return spec is not None and (spec.origin or "").startswith(PACKAGE)
