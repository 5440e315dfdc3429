"""`protocol.c`, and the random traffic, under the sanitizers and on another CPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from ..matrix import PYTHON, ROOT
from ..whole_jobs import run

pytestmark = pytest.mark.shared_memory

NATIVE = ROOT / "adapters" / "_transport" / "native"
WITHOUT_PYTHON = [NATIVE / f"{name}.c" for name in ("arithmetic", "collectives", "link", "runner", "wait")]
FLAGS = [
    "-std=c11",
    "-g",
    "-pthread",
    "-ftree-vectorize",
    "-ffp-contract=off",
    "-Wall",
    "-Wextra",
    "-Werror",
    f"-I{NATIVE}",
]
MEMORY = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
THREADS = ["-fsanitize=thread"]


def call(*command):
    return subprocess.run([*map(str, command)], check=True, timeout=900, stdout=subprocess.PIPE, text=True).stdout


def build(folder, *flags, compiler="gcc"):
    call(compiler, *FLAGS, *flags, *WITHOUT_PYTHON, Path(__file__).with_name("protocol.c"), "-o", folder / "protocol")
    return folder / "protocol"


@pytest.mark.parametrize(("level", "turns"), [("-O0", 60), pytest.param("-O2", 1000, marks=pytest.mark.soak)])
def test_it_stays_in_bounds_whatever_a_peer_writes(level, turns, tmp_path):
    program = build(tmp_path, level, *MEMORY)
    assert call(program, turns).startswith(f"{turns} turns")
    assert call(program, turns, "garbage").startswith(f"{turns} turns")


@pytest.mark.soak
def test_it_has_no_data_race(tmp_path):
    assert call("setarch", "-R", build(tmp_path, "-O1", *THREADS), 1500).startswith("1500 turns")


@pytest.mark.soak
def test_on_aarch64(tmp_path):
    call("sh", ROOT / "scripts" / "install-packages.sh", "aarch64")
    program = build(tmp_path, "-O2", "-static", compiler="aarch64-linux-gnu-gcc")
    assert call("qemu-aarch64", program, 1500) == "1500 turns with baseline\n"


TRAFFIC = """
import rankgroup as rg
from rankgroup._transport import _native
from tests.jobs.test_soak import rounds
from tests.shared_memory.test_repeats import exchange_messages
rg.init()
print(_native.__file__, rounds(range(20)), exchange_messages(300))
"""


@pytest.mark.soak
@pytest.mark.parametrize(("flags", "library"), [(MEMORY, "asan"), (THREADS, "tsan")], ids=["memory", "threads"])
def test_the_random_traffic(flags, library, tmp_path):
    package = shutil.copytree(ROOT / "adapters", tmp_path / "rankgroup")
    extension, headers = package / "_transport" / "_native.abi3.so", sysconfig.get_path("include")
    call(
        "gcc",
        *FLAGS,
        *flags,
        "-O1",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        f"-I{headers}",
        *NATIVE.glob("*.c"),
        "-o",
        extension,
    )
    # Only the extension is instrumented, so the others' accesses are seen only in calls such as memcpy.
    (tmp_path / "suppressions").write_text("called_from_lib:libtorch_cpu.so\ncalled_from_lib:libtorch_python.so\n")
    preloaded = [call("gcc", f"-print-file-name=lib{name}.so").strip() for name in (library, "stdc++")]
    settings = [
        f"LD_PRELOAD={' '.join(preloaded)}",
        f"PYTHONPATH={os.pathsep.join([str(tmp_path), str(ROOT)])}",
        "PYTHONMALLOC=malloc",
        "ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
        f"TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1:suppressions={tmp_path}/suppressions",
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    rank = ["setarch", "-R", "env", *settings, sys.executable, "-c", TRAFFIC]
    outcome = run([*launcher, "--nproc-per-node=4", "--no-python", *rank], PYTHON.environment(), 1500)
    assert outcome.status == 0, outcome.output
    assert outcome.output.count(str(extension)) == 4
