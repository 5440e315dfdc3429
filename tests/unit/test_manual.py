"""No block of the manual goes unchecked, and its shell commands are ones that the programs accept."""

import itertools
import re
import shlex

import pytest
import torch.distributed.run

from rankgroup._tools import cli

from .. import manual
from ..matrix import ROOT

READERS_SCRIPT = "train.py"


def test_every_block_is_of_a_kind_that_is_checked():
    assert [str(block) for block in manual.BLOCKS if block.language not in ("python", "sh", "", "text")] == []
    assert len([block for block in manual.BLOCKS if block.language == "text"]) == 1  # the diagram
    fences = sum(len(re.findall("```|~~~", page.read_text())) for page in manual.PAGES)
    assert fences == 2 * len(manual.BLOCKS)


def test_every_block_of_output_is_compared_by_a_test():
    known = [manual.quoted(name) for name in manual.OUTPUTS]
    assert [str(block) for block in manual.BLOCKS if not block.language and block.text not in known] == []
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in manual.OUTPUTS if f'quoted("{name}")' not in tests] == []


@pytest.mark.parametrize("block", [each for each in manual.BLOCKS if each.language == "sh"], ids=str)
def test_the_commands_are_valid(block):
    for line in block.text.splitlines():
        words = shlex.split(line, comments=True)
        if command := list(itertools.dropwhile(re.compile("[A-Z_]+=").match, words)):
            check(command)


def check(command):
    match command:
        case ["rankgroup", *arguments]:
            cli._parser().parse_args(arguments)
            assert all(is_script(each) for each in arguments if each.endswith(".py"))
        case ["torchrun", *arguments]:
            assert is_script(torch.distributed.run.parse_args(arguments).training_script)
        case ["mpirun" | "horovodrun" | "srun", "-np" | "--ntasks" | "--ntasks-per-node", size, *program]:
            assert size.isdecimal()
            check(program)
        case ["python", script, *_]:
            assert is_script(script)
        case ["make", target, *_]:
            assert re.search(f"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["pip", "install", requirement]:
            extra = re.fullmatch(r"\.(?:\[(\w+)\])?", requirement)[1]
            assert extra is None or f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
        case _:
            pytest.fail(f"nothing checks {shlex.join(command)}")


def is_script(path):
    return path == READERS_SCRIPT or (ROOT / path).is_file()
