"""Whole jobs on a real GPU."""

import textwrap

import pytest

from ..matrix import PYTHON
from ..whole_jobs import run

pytestmark = pytest.mark.only_on("cuda")


def run_on_two_ranks(folder, script):
    (folder / "script.py").write_text(textwrap.dedent(script))
    return run(["rankgroup", "run", "-n", "2", "script.py"], PYTHON.environment(), cwd=folder)


def test_a_horovod_script_can_choose_its_gpu_after_init(tmp_path):
    script = """
        import os, torch, horovod.torch as hvd
        hvd.init()
        hvd.barrier()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert not torch.cuda.is_available()
    """
    status, output = run_on_two_ranks(tmp_path, script)
    assert status == 0, output


def test_a_program_never_sees_the_result_of_an_overdue_transfer(tmp_path):
    script = """
        import time, torch, rankgroup as rg
        rg.torch.nccl.allow_sharing_gpus()
        rg.init(checks=False)
        x = rg.all_reduce_(torch.ones(5, device=rg.device()))
        torch.cuda.synchronize()
        time.sleep(600) if rg.rank() else print("saved", rg.all_reduce_(x, timeout=2).tolist())
    """
    status, output = run_on_two_ranks(tmp_path, script)
    assert (status, "saved" in output) == (1, False), output
    assert "rank 0 exits, because the GPU transfer of all_reduce_, at script.py:7, has failed" in output
