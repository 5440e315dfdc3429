"""The suite's options and fixtures, and which tests each option selects."""

import contextlib
import os

import pytest
import torch

from rankgroup._communicator.operation import STAGING_WARNING
from rankgroup._tools import pytest_plugin

from . import selection
from .hosts.network import two_hosts
from .matrix import LAUNCHERS, ROOT

os.environ["RES_OPTIONS"] = "attempts:0"  # torch asks DNS for a name at each connection to a store
os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"  # on torch 2.10, PyTorch's Flight Recorder is off by default
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank compiles the package
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "tests" / "startup"), os.environ.get("PYTHONPATH")])
)


def pytest_addoption(parser):
    parser.addoption("--two-hosts", action="store_true", help="run the tests for 4 ranks across two network namespaces")
    parser.addoption("--device", choices=["fake", "cuda"], help="run the device tests on it; `-m cuda` implies cuda")


def pytest_configure(config):
    for marker, meaning in selection.MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")
    if config.getoption("markexpr").strip() == "cuda":
        config.option.device = "cuda"
    if config.option.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("torch sees no GPU; `pytest --device fake` needs none")
    os.environ["TEST_DEVICE"] = config.option.device or ""  # read by startup/sitecustomize.py
    if config.getoption("two_hosts"):
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(two_hosts())


@pytest.fixture
def placement(request):
    return pytest_plugin.placement_of(request.node)


@pytest.fixture
def launcher(request):
    """For a test that launches its own job, and names launchers through an indirect parameter."""
    return LAUNCHERS[request.param]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    chosen, kept = {each.name for each in pytest_plugin.chosen(config)}, []
    chosen |= {"python"} if config.getoption("two_hosts") else set()  # the tests there that start ranks one by one
    device = config.option.device
    for item in items:
        where = pytest_plugin.placement_of(item)
        if not selection.can_run(item, where, device):
            continue
        if where:
            item.add_marker(pytest.mark.filterwarnings("error"), append=False)
            if not selection.is_routine(item, where, device):
                item.add_marker(pytest.mark.soak)
        if device:
            item.add_marker(pytest.mark.filterwarnings(f"ignore:{STAGING_WARNING}"))
        if device == "cuda":
            item.add_marker(pytest.mark.cuda)
        own = getattr(getattr(item, "callspec", None), "params", {}).get("launcher", "python")
        is_chosen = where or (own in chosen and not item.get_closest_marker("ranks"))
        if is_chosen:
            kept.append(item)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
