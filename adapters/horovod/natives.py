"""Reading Horovod's own objects where a program passes them to us."""

from __future__ import annotations

import horovod.torch as hvd

from .._base.backend import NativeGroup
from . import engine


def read_group(candidate: object) -> NativeGroup | None:
    if not isinstance(candidate, getattr(hvd, "ProcessSet", ())):
        return None
    process_set: hvd.ProcessSet = candidate
    alive = process_set.process_set_id is not None and engine.is_running()
    return NativeGroup(process_set.ranks or (), alive, (hvd.rank(), hvd.size()) if alive else None)
