"""torch's own `distributed_test`, chosen as for Gloo: `torchs_suite.py gloo|rankgroup|observed [PATTERN]`.

It prints each outcome. torch's runner spawns new interpreters for every test. This one only forks them.
"""

import functools
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
import traceback
import unittest
from datetime import timedelta

SIZE, PATIENCE = 3, 60
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(SIZE), MASTER_ADDR="127.0.0.1")

import torch._dynamo  # noqa: E402, F401 (DDP imports it, which would take seconds in every rank)
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

from rankgroup._api import settings  # noqa: E402
from rankgroup.torch import private  # noqa: E402

SKIP_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def call_dist_op(self, *arguments, **options):
        """Many tests also look for Gloo's name among the profiler's events. The rest of them still runs."""
        return super().call_dist_op(*arguments, **{**options, "expect_event": False})


def rank_main(rank, name, path, outcomes):
    test = Tests(name)
    test.rank, test.file_name = rank, path
    try:
        timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
        dist.init_process_group("gloo", test.init_method, timeout, SIZE, rank)
        dist.barrier()
        getattr(test, name)()
        test._barrier()
        outcome = "passed"
    except unittest.SkipTest:
        outcome = "skipped"
    except SystemExit as exit:
        outcome = "skipped" if exit.code in SKIP_CODES else f"failed: exit {exit.code}"
    except BaseException as error:
        place = traceback.extract_tb(error.__traceback__)
        line = next((each.lineno for each in reversed(place) if each.filename == suite.__file__), 0)
        outcome = f"failed: line {line}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    outcomes.send(outcome)
    time.sleep(PATIENCE)  # leaving would fail the ranks that have not finished


def run(name):
    if getattr(getattr(Tests, name), "__unittest_skip__", False):
        return "skipped"
    common_distributed.initialize_temp_directories()
    suite.Barrier.init()
    context, outcomes = multiprocessing.get_context("fork"), []
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        target = functools.partial(rank_main, name=name, path=f"{folder}/store", outcomes=sender)
        ranks = [context.Process(target=target, args=(rank,)) for rank in range(SIZE)]
        for each in ranks:
            each.start()
        while len(outcomes) < SIZE and set(outcomes) <= {"passed"}:
            is_ready = receiver in multiprocessing.connection.wait([receiver, *(r.sentinel for r in ranks)], PATIENCE)
            outcomes.append(receiver.recv() if is_ready else "failed: a rank hangs or has died")
        for each in ranks:
            each.kill()
            each.join()
    common_distributed.cleanup_temp_dir()
    return outcomes[-1]


if __name__ == "__main__":
    if sys.argv[1] != "gloo":
        settings.overrides["observes"] = sys.argv[1] == "observed"
        private.redirect_backends(lambda size: True)
    for name in unittest.TestLoader().getTestCaseNames(Tests):
        if re.search("".join(sys.argv[2:]), name):
            print(f"\n{name} {run(name)}", flush=True)
