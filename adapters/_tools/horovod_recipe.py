"""How Horovod is configured for a build: the patches to its source, and its build variables."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import sys
from pathlib import Path

# (file, old text, new text)
_PATCHES = (
    # torch's headers need C++20.
    ("horovod/torch/CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    # Built below C++17, the bundled Gloo fails to link with that C++20 code.
    ("CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 17)"),
    # Debug information slows the build and is most of the wheel.
    (
        "CMakeLists.txt",
        'string(REPLACE "-O2" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO',
        'string(REPLACE "-O2 -g" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO',
    ),
    # Process sets would listen at the address of the host's name, which may be loopback.
    (
        "horovod/common/gloo/gloo_context.cc",
        "assert(global_context.IsEnabled());",
        "assert(global_context.IsEnabled()); gloo_iface_ = global_context.gloo_iface_;",
    ),
    # Ranks that share a local rank in the world would look for each other under their local ranks in the set.
    (
        "horovod/common/gloo/gloo_context.cc",
        "std::to_string(local_rank) + process_set_suffix",
        "std::to_string(global_context.local_ctx->rank) + process_set_suffix",
    ),
    # Two threads wait for a rank that is being killed. If the other thread reaps it first, this wait returns status 0.
    (
        "horovod/runner/common/util/safe_shell_exec.py",
        "exit_code = executor_shell.wait()",
        "exit_code = executor_shell.wait() or (128 + signal.SIGTERM if exit_event.is_set() else 0)",
    ),
)

# Beside a CUDA torch, any nvcc on PATH would make Horovod look for a toolkit.
_FOR_THE_CPU = (
    ("cmake/Modules/FindPytorch.cmake", 'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)', "set(Pytorch_CUDA FALSE)"),
)

_FOR_A_GPU = (
    # CUDA 13's headers need C++17.
    ("horovod/common/ops/cuda/CMakeLists.txt", "set(CMAKE_CUDA_STANDARD 11)", "set(CMAKE_CUDA_STANDARD 17)"),
)

# Horovod reads other HOROVOD_* variables when it runs, and those must not cause a new build.
_BUILD_VARIABLE = re.compile(
    r"HOROVOD_(GPU(_.+)?|WITH(OUT)?_.+|BUILD_.+|(CUDA|NCCL|ROCM)_HOME|NCCL_(INCLUDE|LIB|LINK)|NVTX_INCLUDE"
    r"|CPU_OPERATIONS|ALLOW_MIXED_GPU_IMPL|DEBUG|CMAKE)"
)
_TAKES_A_PATH = ("_HOME", "_INCLUDE", "_LIB", "_CMAKE")
_TAKES_A_LIBRARY = (
    "HOROVOD_GPU",
    "HOROVOD_CPU_OPERATIONS",
    "HOROVOD_NCCL_LINK",
)  # whose name Horovod wants in capitals


def users_variables() -> dict[str, str]:
    """Horovod's build variables that are set in the environment."""
    found = {}
    for name in sorted(filter(_BUILD_VARIABLE.fullmatch, os.environ)):
        if value := os.environ[name].strip():
            if name.endswith(_TAKES_A_PATH):
                value = os.path.expanduser(value)
            found[name] = value.upper() if name.startswith(_TAKES_A_LIBRARY) else value
    return found


def is_for_gpu() -> bool:
    return any(name.startswith("HOROVOD_GPU") for name in users_variables())


def variables(*, has_mpi: bool) -> dict[str, str]:
    """The user's variables, and our default for each component that the user has not chosen."""
    chosen = users_variables()
    defaults = {"PYTORCH": True, "GLOO": True, "MPI": has_mpi, "TENSORFLOW": False, "MXNET": False}
    for component, is_built in defaults.items():
        choices = {True: f"HOROVOD_WITH_{component}", False: f"HOROVOD_WITHOUT_{component}"}
        if not chosen.keys() & choices.values():
            chosen[choices[is_built]] = "1"
    return chosen


def compiler_flags() -> str:
    """conda's torch keeps pybind11's headers in the environment's folder, which is searched after all others."""
    return f"{os.environ.get('CXXFLAGS', '')} -idirafter {shlex.quote(str(Path(sys.prefix, 'include')))}"


def patch(source: Path) -> None:
    for name, old, new in _patches():
        file = source / name
        file.write_text(file.read_text().replace(old, new))


def digest() -> str:
    return hashlib.sha256(repr((_patches(), users_variables())).encode()).hexdigest()[:8]


def _patches() -> tuple[tuple[str, str, str], ...]:
    return _PATCHES + (_FOR_A_GPU if is_for_gpu() else _FOR_THE_CPU)
