"""`rankgroup install-horovod`: patch Horovod's source release, and build it against the installed torch."""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_BUILD_PACKAGES = ("setuptools>=70.1",)  # which builds wheels by itself
_RUN_PACKAGES = ("cffi", "cloudpickle", "packaging", "psutil", "pyyaml")

_COMPILER_ERROR = re.compile(r"\d\)?: (fatal )?error:")
_PROGRESS = re.compile(r"\s*\[\s*(\d+)%\]")

# (file, old text, new text)
_PATCHES = (
    # torch's headers need C++20. Horovod asks for C++14, which is why `pip install horovod` fails.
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
_TAKES_CAPITALS = ("HOROVOD_GPU", "HOROVOD_CPU_OPERATIONS", "HOROVOD_NCCL_LINK")  # a library's name


class InstallError(Exception):
    """The installation stopped; the message says why and what to do."""


class _Log:
    """Runs commands with their output in one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_text("")

    def pip(self, *arguments: str, environment: Mapping[str, str] | None = None) -> None:
        self.run([sys.executable, "-m", "pip", *arguments], environment)

    def run(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        shown = -10  # percent
        with (
            self.path.open("a", buffering=1) as log,
            subprocess.Popen(
                command,
                env={**os.environ, **(environment or {})},
                cwd=self.path.parent,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as process,
        ):
            print("$", *command, file=log)
            for line in process.stdout or ():
                log.write(line)
                if (step := _PROGRESS.match(line)) and int(step[1]) // 10 > shown // 10:
                    shown = int(step[1])
                    _say(f"Compiling: {shown}%")
        if process.returncode != 0:
            lines = self.path.read_text().splitlines()
            # pip's own traceback is long, and would hide the compiler's errors.
            excerpt = "\n".join([line for line in lines if _COMPILER_ERROR.search(line)][:5] or lines[-20:])
            raise InstallError(f"`{' '.join(command)}` failed:\n{excerpt}\nThe whole log is {self.path}")


def install(*, cache: Path | None = None, jobs: int | None = None, rebuild: bool = False) -> None:
    """Install Horovod into this Python, building its wheel unless the cache holds one that fits."""
    if importlib.util.find_spec("pip") is None:
        raise InstallError(f"pip is missing: {sys.executable} -m ensurepip")
    mpi = _mpi_version()
    cache = cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankgroup", "horovod")
    folder = cache.resolve() / cache_key(mpi)
    wheel = None if rebuild else next(folder.glob("horovod-*.whl"), None)
    if wheel is None:
        _check_prerequisites()
    folder.mkdir(parents=True, exist_ok=True)
    if wheel is None:
        wheel = _build(folder, with_mpi=mpi is not None, jobs=jobs or min(os.cpu_count() or 1, 8))

    log = _Log(folder / "install.log")
    _say(f"Installing {wheel}")
    log.pip("install", *_RUN_PACKAGES)
    log.pip("install", "--force-reinstall", "--no-deps", str(wheel))
    log.run([sys.executable, "-c", "import horovod.torch as hvd; assert hvd.gloo_built() or hvd.mpi_built()"])
    built = variables(has_mpi=mpi is not None)
    controllers = [name for name in ("Gloo", "MPI") if built.get(f"HOROVOD_WITHOUT_{name.upper()}") != "1"]
    device = "GPUs" if _is_for_gpu() else "the CPU"
    note = "" if mpi else " (no mpicxx on PATH)"
    _say(f"Horovod {VERSION} is installed, for {device}. Its controllers: {' and '.join(controllers)}{note}.")


def cache_key(mpi: str | None) -> str:
    """Name everything that the compiled extension depends on."""
    parts = (
        VERSION,
        sysconfig.get_config_var("SOABI"),
        f"torch-{_torch_version()}",
        mpi or "no-mpi",
        hashlib.sha256(repr((_patches(), _users_variables())).encode()).hexdigest()[:8],
    )
    return re.sub(r"[^\w.+-]+", "-", "_".join(parts))


def _mpi_version() -> str | None:
    """The MPI that a build would link to, or None where there is none to compile against."""
    if not (shutil.which("mpicxx") and shutil.which("mpirun")):
        return None
    # Debian's run-time package brings mpicxx without the headers.
    probe = subprocess.run(["mpicxx", "-E", "-x", "c++", "-"], input=b"#include <mpi.h>", capture_output=True)
    if probe.returncode != 0:
        return None
    banner = _output_of("mpirun", "--version")
    number = re.search(r"\d+(\.\d+)+", banner)
    return f"{'openmpi' if 'Open' in banner else 'mpi'}-{number.group() if number else 'unknown'}"


def _check_prerequisites() -> None:
    missing = []
    compiler = os.environ.get("CXX", "g++").split()[0]
    if not shutil.which(compiler):
        missing.append(f"{compiler}, a C++20 compiler: apt-get install g++")
    if not shutil.which("make"):
        missing.append("make: apt-get install make")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's headers: apt-get install python3-dev")
    if _is_for_gpu() and not _torch_has_gpu_support():
        missing.append(f"a torch that is built for GPUs (found {_torch_version()}); or unset HOROVOD_GPU*")
    if missing:
        raise InstallError("building Horovod needs:\n" + "\n".join(f"  - {item}" for item in missing))


def _build(folder: Path, *, with_mpi: bool, jobs: int) -> Path:
    log = _Log(folder / "build.log")
    _say(f"Building Horovod {VERSION} for torch {_torch_version()}. This takes minutes. Log: {log.path}")
    for name, value in _users_variables().items():
        _say(f"Using {name}={value}")
    log.pip("install", *_BUILD_PACKAGES, *_RUN_PACKAGES)
    with tempfile.TemporaryDirectory(prefix="rankgroup-horovod-") as scratch:
        source = _download(Path(scratch), log)
        # Horovod's build fails with cmake 4. This one stays out of the environment.
        log.pip("install", "--target", f"{scratch}/cmake", "cmake>=3.13,<4")
        for name, old, new in _patches():
            file = source / name
            file.write_text(file.read_text().replace(old, new))
        # conda's torch keeps pybind11's headers in the environment's folder, which is searched after all others.
        flags = f"{os.environ.get('CXXFLAGS', '')} -idirafter {shlex.quote(str(Path(sys.prefix, 'include')))}"
        cmake = {"HOROVOD_CMAKE": f"{scratch}/cmake/cmake/data/bin/cmake"}
        environment = {**cmake, **variables(has_mpi=with_mpi), "CXXFLAGS": flags, "MAKEFLAGS": f"-j{jobs}"}
        arguments = ("--verbose", "--no-deps", "--no-build-isolation", "--wheel-dir", scratch, str(source))
        log.pip("wheel", *arguments, environment=environment)
        built = next(Path(scratch).glob("horovod-*.whl"))
        # Two steps, so that an interrupted copy is never taken for a cached wheel.
        partial = Path(shutil.copy(built, folder / f"{os.getpid()}.partial"))
        return partial.replace(folder / built.name)


def _download(scratch: Path, log: _Log) -> Path:
    """Fetch through pip, which knows the user's index and checks the hash before it runs anything."""
    _say("Downloading the source and checking its hash")
    requirement = scratch / "requirements.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ("--no-deps", "--no-binary", "horovod", "--no-build-isolation", "--require-hashes")
    log.pip("download", *options, "--dest", str(scratch), "--requirement", str(requirement))
    with tarfile.open(scratch / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def _output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def _torch_version() -> str:
    import torch  # here, so that the other subcommands start without it

    return torch.__version__


def _torch_has_gpu_support() -> bool:
    import torch

    return bool(torch.version.cuda or torch.version.hip)


def _say(message: str) -> None:
    print(message, flush=True)


def _users_variables() -> dict[str, str]:
    """Horovod's build variables that are set in the environment."""
    found = {}
    for name in sorted(filter(_BUILD_VARIABLE.fullmatch, os.environ)):
        if value := os.environ[name].strip():
            if name.endswith(_TAKES_A_PATH):
                value = os.path.expanduser(value)
            found[name] = value.upper() if name.startswith(_TAKES_CAPITALS) else value
    return found


def _is_for_gpu() -> bool:
    return any(name.startswith("HOROVOD_GPU") for name in _users_variables())


def variables(*, has_mpi: bool) -> dict[str, str]:
    """The user's variables, and our default for each component that the user has not chosen."""
    chosen = _users_variables()
    defaults = {"PYTORCH": True, "GLOO": True, "MPI": has_mpi, "TENSORFLOW": False, "MXNET": False}
    for component, is_built in defaults.items():
        choices = {True: f"HOROVOD_WITH_{component}", False: f"HOROVOD_WITHOUT_{component}"}
        if not chosen.keys() & choices.values():
            chosen[choices[is_built]] = "1"
    return chosen


def _patches() -> tuple[tuple[str, str, str], ...]:
    return _PATCHES + (_FOR_A_GPU if _is_for_gpu() else _FOR_THE_CPU)
