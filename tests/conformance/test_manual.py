"""The manual's examples, page by page, as they are printed."""

import contextlib
import os
import re

import pytest
import torch

import rankgroup as rg

from ..matrix import NATURAL, ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from importing Ignite


def run_page(name, folder):
    page, namespace = ROOT / "docs" / f"{name}.md", {"pytest": pytest, "rg": rg, "torch": torch}
    text = page.read_text()
    blocks = list(re.finditer(r"```python\n(.*?)```", text, re.S))
    assert blocks
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        for block in blocks:
            exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), namespace)
    return namespace


@pytest.mark.ranks(4, launchers=NATURAL, restart=True)
def test_the_pages_for_every_backend(tmp_path):
    run_page("testing", tmp_path)["test_sum"]()
    for name in ("messages", "gradients", "redistribution", "integrations", "api"):
        run_page(name, tmp_path)


@pytest.mark.ranks(4, launchers=["horovodrun"], restart=True)
def test_coming_from_horovod(tmp_path):
    run_page("from-horovod", tmp_path)


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
def test_coming_from_torch_distributed(tmp_path):
    run_page("from-torch-distributed", tmp_path)
