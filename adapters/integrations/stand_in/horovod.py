"""The package `horovod` under `rankgroup run`. Its modules for PyTorch all hold rankgroup's implementation."""

import importlib
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

__version__ = "0.28.1"
__path__: list[str] = []  # makes it a package

_OURS = "rankgroup.integrations.horovod"
_ELASTIC = f"{_OURS}.elastic"

# Each of Horovod's modules, and the one from which it gets its names.
_SOURCES = {
    **dict.fromkeys(["torch", "torch.mpi_ops", "torch.functions", "torch.optimizer", "torch.sync_batch_norm"], _OURS),
    **dict.fromkeys(["common", "common.process_sets"], _OURS),
    "common.exceptions": f"{_OURS}.errors",
    "torch.compression": f"{_OURS}.compression",
    **dict.fromkeys(["torch.elastic", "torch.elastic.state", "torch.elastic.sampler", "common.elastic"], _ELASTIC),
}


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        is_known = package == __name__ and rest in _SOURCES
        return ModuleSpec(name, self, origin=__file__, is_package=True) if is_known else None

    def exec_module(self, module: ModuleType) -> None:
        source = importlib.import_module(_SOURCES[module.__name__.partition(".")[2]])
        vars(module).update({name: value for name, value in vars(source).items() if not name.startswith("_")})
        if module.__name__ == f"{__name__}.torch":  # Horovod's imports these, so scripts need not
            for name in _SOURCES:
                importlib.import_module(f"{__name__}.{name}")


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    np: int | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    **others: Any,
) -> list[T]:
    """On this host. Of the `others`, those that choose a controller or tune the launcher make no difference."""
    names = {each.partition(":")[0].strip() for each in (hosts or "localhost").split(",")}
    elastic = [name for name in others if others[name] and name.startswith(("min_n", "max_n", "host_discovery"))]
    if hostfile or elastic or not names <= {"localhost", "127.0.0.1", socket.gethostname()}:
        raise NotImplementedError(
            "rankgroup's horovod.run starts a fixed number of ranks on this host. Use `rankgroup run`."
        )
    results: list[T] = importlib.import_module("rankgroup").spawn(func, np or num_proc, args or (), kwargs)
    return results


sys.meta_path.insert(0, _Importer())
