"""The rules of the package's structure."""

import ast
import importlib.util
import re
import subprocess
import sys

import pytest

import rankgroup as rg

from ..matrix import ROOT

PACKAGE = ROOT / "adapters"
HOMES = {
    "torch.distributed": {"torch", "integrations", "_tools"},
    "horovod": {"horovod"},
    "mpi4py": {"mpi"},
    "ignite": {"integrations"},
}

# From the bottom up. A folder may import from those on earlier lines, and from the modules beside the folders.
LAYERS = [
    ["_transport"],
    ["_membership"],
    ["torch"],
    ["horovod", "mpi"],
    ["_communicator"],
    ["_collectives"],
    ["_values"],
    ["_redistribute"],
    ["_api"],
    ["integrations"],
    ["_tools"],
]
HEIGHT = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}


def imports():
    """(folder, module) for every import in the package. Our own modules are named from `rankgroup` down."""
    for file in {*PACKAGE.rglob("*.py")} - {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}:
        package = ".".join(["rankgroup", *file.parent.relative_to(PACKAGE).parts])
        folder = file.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((folder, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((folder, f"{module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("library", HOMES)
def test_only_a_backends_folder_imports_its_library(library):
    assert {folder for folder, name in imports() if name.startswith(library)} == HOMES[library]


def test_imports_point_downwards():
    edges = {(folder, name.split(".")[1]) for folder, name in imports() if name.startswith("rankgroup.")}
    between_folders = [(source, target) for source, target in edges if target in HEIGHT and target != source]
    assert [(source, target) for source, target in between_folders if HEIGHT[target] >= HEIGHT.get(source, 0)] == []


def test_every_lock_is_safe_from_interrupts():
    users = [
        file.name for file in PACKAGE.rglob("*.py") if re.search(r"threading(\.| import .*)R?Lock", file.read_text())
    ]
    assert users == ["_locks.py"]


def test_every_folder_is_packaged():
    listed = set(re.findall(r'"rankgroup\.([\w.]+)",', (ROOT / "pyproject.toml").read_text()))
    assert listed == {".".join(file.parent.relative_to(PACKAGE).parts) for file in PACKAGE.glob("*/**/__init__.py")}


def test_every_public_name_is_documented():
    reference, *others = ((ROOT / "docs" / name).read_text() for name in ("api.md", "recipes.md", "elastic.md"))
    examples = "".join(re.findall(r"```python\n(.*?)```", reference + "".join(others), re.S))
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
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings], page.name
