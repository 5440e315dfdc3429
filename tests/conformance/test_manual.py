"""Every Python block of the manual, as it is printed. A page's blocks run in order, as one program."""

import contextlib

import pytest
import torch

import rankgroup as rg

from .. import manual
from ..internals import sync
from ..matrix import NATURAL

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),  # from importing Ignite
    pytest.mark.tools,
]

# These need one launcher or some preparation, and have tests of their own.
SPECIAL = {"elastic.md", "from-horovod.md", "from-torch-distributed.md", "recipes.md", "recovery.md"}


def run_page(name):
    namespace = {"rg": rg, "torch": torch}
    for block in manual.BLOCKS:
        if block.page.name == name and block.language == "python":
            source = "\n" * block.line + block.text  # so that a traceback shows the page's own lines
            exec(compile(source, block.page, "exec"), namespace)
    for variable, value in namespace.items():
        if variable.startswith("test_"):
            value()
    return namespace


@pytest.mark.ranks(4, launchers=NATURAL, restart=True)
def test_the_pages_for_every_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page in manual.PAGES:
        if page.name not in SPECIAL:
            rg.init()  # the page before may have shut down
            run_page(page.name)


@pytest.mark.ranks(4, launchers=NATURAL, restart=True)
def test_recovery_from_a_timeout():
    if rg.rank() != 3:
        with pytest.raises(rg.PeerTimeoutError):
            rg.barrier(timeout=0.2)
    sync()
    with contextlib.suppress(rg.GroupBrokenError):  # the late rank may still find what the others sent
        rg.barrier()
    found = run_page("recovery.md")
    assert (found["step"], found["group"]) == (10, rg.Group.world())


@pytest.mark.ranks(4, launchers=["horovodrun"], init=None, restart=True)
def test_coming_from_horovod():
    assert run_page("from-horovod.md")["hvd"].__name__ == "horovod.torch"


@pytest.mark.ranks(4, launchers=["torchrun"], init=None, restart=True)
def test_coming_from_torch_distributed():
    assert run_page("from-torch-distributed.md")["x"] == 4


@pytest.mark.ranks(4, launchers=["torchrun", "mpirun"], init=None)
def test_the_page_on_elastic_training():
    run_page("elastic.md")
    torch.distributed.destroy_process_group()
