"""The manual's fenced blocks. There are three kinds, and `unit/test_manual.py` refuses any other.

- `python` runs on real ranks, in `conformance/test_manual.py`.
- `sh` is checked against the commands' parsers, in `unit/test_manual.py`.
- A block without a language is output. The test that produces it compares it, through `quoted`.
"""

import re
from pathlib import Path
from typing import NamedTuple

from .matrix import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# How each block of output begins, by the name under which a test asks for it.
OUTPUTS = {
    "group_all_reduce": "rank 0 holds",
    "uneven_ddp": "MismatchError",
    "stuck_job": "rankgroup.PeerTimeoutError",
    "trace": "Job ",
    "status": "Straggler",
}

_FENCED = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```", re.MULTILINE)


class Block(NamedTuple):
    page: Path
    line: int  # of the opening fence
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def _blocks_of(page):
    text = page.read_text()
    for match in _FENCED.finditer(text):
        yield Block(page, text.count("\n", 0, match.start()) + 1, match[2], match[3])


BLOCKS = [block for page in PAGES for block in _blocks_of(page)]


def quoted(name):
    (block,) = (each for each in BLOCKS if not each.language and each.text.startswith(OUTPUTS[name]))
    return block.text
