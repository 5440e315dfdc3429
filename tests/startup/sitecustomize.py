"""Runs first in every Python process that the tests start.

The garbage collector scans torch's modules again and again while they are imported, and once more at exit. That is
two fifths of a short job's time, so objects that exist while torch is being imported are put out of its reach.
"""

import gc
import importlib
import os
import sys


def freeze_while_torch_loads(phase, info):
    if phase == "start" and "torch" in sys.modules:
        gc.freeze()
        if not getattr(sys.modules["torch"].__spec__, "_initializing", False):
            gc.callbacks.remove(freeze_while_torch_loads)


gc.callbacks.append(freeze_while_torch_loads)

if (device := os.environ.get("TEST_DEVICE")) and sys.orig_argv[1:3] == ["-m", "rankgroup._tools.pytest_rank"]:
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    importlib.import_module("tests.devices.ranks").install(device)
