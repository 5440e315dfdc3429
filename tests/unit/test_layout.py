"""The rules of the package's structure."""

import ast
import re
import subprocess
import sys

import pytest

import rankgroup as rg

from ..matrix import ROOT

PACKAGE = ROOT / "adapters"
HOMES = {"torch.distributed": "torch", "horovod": "horovod", "mpi4py": "mpi", "ignite": "integrations"}

# From the bottom up. A folder may import from those on earlier lines.
LAYERS = [
    ["_cache", "_errors"],
    ["_environment"],
    ["_concurrency"],
    ["_launching", "_trace", "_transport"],
    ["_control", "_shared_memory"],
    ["torch"],
    ["horovod", "mpi"],
    ["_values"],
    ["_layouts"],
    ["_communicator"],
    ["_runtime"],
    ["_operations"],
    ["_gradients"],
    ["_api"],
    ["_horovod_api"],
    ["_doctor", "_run", "_stand_in", "_testing", "integrations"],
]
HEIGHT = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}


def imports():
    """(folder, level, module) for every import in the package's folders."""
    for file in PACKAGE.glob("*/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.parent.name, 0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((file.parent.name, node.level, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("library", HOMES)
def test_only_a_backends_folder_imports_its_library(library):
    assert {folder for folder, level, name in imports() if not level and name.startswith(library)} == {HOMES[library]}


def test_imports_point_downwards():
    edges = {
        (folder, name.partition(".")[0])
        for folder, level, name in imports()
        if level == 2 and not name.startswith("None.")
    }
    assert [(source, target) for source, target in edges if HEIGHT[target] >= HEIGHT[source]] == []


def test_every_lock_is_safe_from_interrupts():
    users = [
        file.name for file in PACKAGE.rglob("*.py") if re.search(r"threading(\.| import .*)R?Lock", file.read_text())
    ]
    assert users == ["locks.py"]


def test_every_folder_is_packaged():
    listed = set(re.findall(r'"rankgroup\.(\w+)",', (ROOT / "pyproject.toml").read_text()))
    assert listed == {file.parent.name for file in PACKAGE.glob("*/__init__.py")}


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    examples = "".join(re.findall(r"```python\n(.*?)```", reference, re.S))
    assert [name for name in rg.__all__ if f"`{name}" not in reference] == []
    assert [name for name in rg.__all__ if f"rg.{name}" not in examples and not name.endswith("Error")] == []
    assert all(getattr(rg, name).__doc__ for name in rg.__all__)


def test_importing_starts_and_changes_nothing():
    program = """
import os, sys, threading, torch
state = lambda: (dict(os.environ), sys.excepthook, threading.active_count(), os.listdir("/proc/self/fd"))
before = state()
import rankgroup
assert state() == before
rankgroup.all_reduce(1, group=range(1))
assert state() == before
assert not {"horovod", "mpi4py"} & sys.modules.keys()

for _ in range(300):  # nor do calls that are pending at exit abort it
    rankgroup.all_reduce(torch.ones(100_000), async_op=True)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings], page.name
