"""`rg.spawn`, and `horovod.run` on top of it. The notebook is in `test_recipes.py`."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch

import rankgroup as rg

from ..matrix import PYTHON
from ..whole_jobs import run
from .commands import command


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = psutil.Process().children(recursive=True)
    yield
    assert psutil.Process().children(recursive=True) == before


def test_the_first_exception_comes_with_its_ranks_traceback():
    class LocalError(Exception):
        pass

    def fail(message, *, on):
        if rg.rank() == on:
            threading.Thread(target=time.sleep, args=(600,)).start()  # so that it cannot exit
            raise LocalError(message)
        rg.barrier() if rg.rank() else time.sleep(600)  # one raises because of it, and one never notices

    with pytest.raises(LocalError, match=r"^no such file$") as caught:
        rg.spawn(fail, 3, ["no such file"], {"on": 2})
    assert str(caught.value.__cause__).startswith("on rank 2:\nTraceback")
    assert "raise LocalError(message)" in str(caught.value.__cause__)


@pytest.mark.soak
def test_the_ranks_have_torchs_default_group_too():
    def train():
        torch.manual_seed(rg.rank())
        return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)).module.weight

    first, second = rg.spawn(train, 2)
    assert torch.equal(first, second)


class UnloadableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def raise_unloadable():
    raise UnloadableError("two", "words")


@pytest.mark.soak
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 0 was ended by signal 9"),
        (lambda: os._exit(0), "rank 0 exited before the function had returned"),
        (raise_unloadable, "rank 0 raised .*UnloadableError: two words"),
    ],
)
def test_a_rank_that_leaves_no_exception(function, message):
    with pytest.raises(rg.PeerFailedError, match=message):
        rg.spawn(function, 1)


@pytest.mark.soak
def test_a_timeout_names_the_ranks_that_still_run():
    with pytest.raises(rg.PeerTimeoutError, match="waiting for rank 1") as caught:
        rg.spawn(lambda: time.sleep(600 * rg.rank()), 2, timeout=15)
    assert caught.value.missing == (1,)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((4, print), TypeError), ((print, 0), ValueError), ((print, "2"), TypeError), ((print, 2, "text"), TypeError)],
)
def test_bad_arguments_start_nothing(arguments, error):
    with pytest.raises(error, match=r"^spawn: "):
        rg.spawn(*arguments)


@pytest.mark.soak
def test_horovods_run(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import horovod, horovod.torch as hvd, torch\n"
        "def total(x):\n"
        "    hvd.init()\n"
        "    return hvd.allreduce(torch.tensor(x + hvd.rank()), op=hvd.Sum).item()\n"
        "print(horovod.run(total, args=(10,), np=2, use_gloo=True))\n"
    )
    assert run(command(script), PYTHON.environment()) == (0, "[21, 21]\n")
