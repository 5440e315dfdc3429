"""The script of a benchmark's ranks: `job.py FILE SUITE...`."""

import json
import sys
from pathlib import Path

import rankgroup as rg

from . import (
    collectives,
    costs,
    growth,
    hand_over,
    horovod_api,
    language_models,
    messages,
    observing,
    redistribution,
    training,
    watching,
    workloads,
)

SUITES = {
    "all_reduce": collectives.all_reduce,
    "fastest_rivals": collectives.fastest_rivals,
    "limits": collectives.limits,
    "sweeps": collectives.sweeps,
    "half_precision": collectives.half_precision,
    "calls": costs.calls,
    "collectives": collectives.others,
    "workloads": workloads.rows,
    "rules": costs.rules,
    "checks": costs.checks,
    "overlap": costs.overlap,
    "memory": costs.memory,
    "crowding": messages.crowding,
    "messages": messages.rows,
    "idle": costs.idle,
    "redistribution": redistribution.rows,
    "training": training.rows,
    "language_models": language_models.rows,
    "observed_training": observing.rows,
    "watching": watching.rows,
    "horovod_api": horovod_api.rows,
    "hand_over": hand_over.rows,  # after "training", which starts torch.distributed itself
    "subgroup": workloads.subgroup,
    "leaves": growth.leaves,  # last, because it leaves tracemalloc running
}

if __name__ == "__main__":
    rg.init()
    rows = {name: list(SUITES[name]()) for name in sys.argv[2:]}
    if rg.rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(rows))
