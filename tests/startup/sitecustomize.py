"""Runs first in every Python process that the tests start.

The garbage collector scans torch's modules again and again while they are imported, and once more at exit. That is
two fifths of a short job's time, so objects that exist while torch is being imported are put out of its reach.
"""

import gc
import sys


def freeze_while_torch_loads(phase, info):
    if phase == "start" and "torch" in sys.modules:
        gc.freeze()
        if not getattr(sys.modules["torch"].__spec__, "_initializing", False):
            gc.callbacks.remove(freeze_while_torch_loads)


gc.callbacks.append(freeze_while_torch_loads)
