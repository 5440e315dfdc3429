"""Whatever arrives as a header, the decoder returns a value or refuses with one kind of error."""

import contextlib
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rankgroup as rg
from rankgroup._errors import MalformedError
from rankgroup._values.decoding import Decoder
from rankgroup._values.encoding import encode

from ..matrix import ROOT

pytestmark = pytest.mark.filterwarnings("error")
seeded = settings(max_examples=600, derandomize=True, database=None)

BUDGET = 10_000
GOOD = encode(
    [
        {"a": torch.ones(2), 1: (np.ones((1, 2), "i2,f4"), np.float32(1))},
        torch.nn.Linear(1, 1).state_dict(),
        "é",
        1j,
        9**99,
    ],
    allow_pickle=False,
).header

TAGS = [
    "list",
    "tuple",
    "dict",
    "OrderedDict",
    "buffer",
    "str",
    "str_",
    "bytes",
    "bytearray",
    "int",
    "float",
    "complex",
    *["long", "once", "again", "items", "literals", "blobs", "scalars", "rows", "ragged", "mixed", "repeats"],
]
KINDS = ["cpu", "cuda", "meta", "array", "scalar", "bytes"]
DTYPES = ["float32", "qint8", "int4", "<f8", "|O", "|O8", "|V0", "<U9", "<M8[x]", "[('a', 'O')]", "[[[", "[1]", "[]"]
sizes = st.integers(-1, 3) | st.sampled_from([2**31, 2**63, 10**30])
atoms = st.none() | st.booleans() | sizes | st.floats() | st.text(max_size=3) | st.sampled_from(TAGS + KINDS + DTYPES)
junk = st.recursive(atoms, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=1), inner))
trees = st.recursive(
    atoms, lambda inner: st.builds(lambda t, c: [t, *c], st.sampled_from(TAGS), st.lists(inner, max_size=4))
)
specs = st.tuples(st.sampled_from(KINDS), st.sampled_from(DTYPES), st.lists(sizes, max_size=3))


def decode(head):
    decoder = Decoder(head)
    decoder.allocate(BUDGET)
    assert sum(buffer.nbytes for buffer in (*decoder.payload.host, *decoder.payload.device)) <= BUDGET
    return decoder.value(allow_pickle=False, local_classes={})


def survives(head):
    with contextlib.suppress(MalformedError):
        decode(head)


@seeded
@given(st.binary(max_size=30) | junk.map(lambda value: json.dumps(value).encode()))
def test_noise(head):
    survives(head)


@seeded
@given(trees, st.lists(specs, max_size=2), st.lists(st.integers(-1, 2), max_size=1))
def test_near_misses(tree, buffers, tracked):
    survives(json.dumps([tree, buffers, tracked]).encode())


@seeded
@given(st.integers(0, len(GOOD)), st.integers(0, 4), st.text('[]{},"0-9e.fO', max_size=3))
def test_a_damaged_good_header(start, removed, inserted):
    survives(GOOD[:start] + inserted.encode() + GOOD[start + removed :])


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (b"[" + b'["list",' * 65 + b"1" + b"]" * 65 + b",[],[]]", "nested more than 64 deep"),
        (b"[" * 1_000_000, "not valid JSON"),
        (b'[null,[["cpu","float64",[1000000,1000000]]],[]]', "more bytes than its sender has announced"),
        (b'[null,[["cpu","uint8",[-20000]],["cpu","uint8",[20000]]],[]]', "negative"),
        (b'[["buffer",0],[["array","[(\'a\', \'O\')]",[1]]],[]]', "pointers"),
        (b'[["buffer",-1],[["cpu","uint8",[1]]],[]]', "no tensor or array -1"),
        (b'[["buffer",0],[["cpu","uint8",[1]]],[0]]', "a gradient where there can be none"),
        (b'[["dict",["list"],1],[],[]]', "unhashable"),
        (b'[["list",["once",0,["tuple"]],["once",1,["tuple",["again",0]]]],[],[]]', "unknown kind of node"),
        (b'[["long","list",["mixed",["items",0,0],["items",1]]],[],[]]', "differ in length"),
        (b'[["long","list",["ragged","list",["items",5],["items",1]]],[],[]]', "differ in length"),
    ],
    ids=["deep", "very deep", "huge", "negative", "pointers", "index", "gradient", "key", "chain", "mixed", "ragged"],
)
def test_what_is_refused(head, reason):
    with pytest.raises(rg.Error, match=reason):
        decode(head)


COLUMNS = encode(
    [[{"a": n, "b": (b"b", np.int8(1)), "c": [None] * (n % 2)} for n in range(128)], [1, b"x"] * 64], allow_pickle=False
).message()


@seeded
@given(st.integers(0, len(COLUMNS.header)), st.integers(0, 2), st.text('[],"0123', max_size=2), st.integers(0, 9999))
def test_damaged_columns(start, removed, inserted, damage):
    with contextlib.suppress(MalformedError):
        decoder = Decoder(COLUMNS.header[:start] + inserted.encode() + COLUMNS.header[start + removed :])
        decoder.allocate(BUDGET)
        for sink, source in zip(decoder.payload.host, COLUMNS.payload.host, strict=False):
            sink.zero_()[: len(source)] = source[: len(sink)]
            if damage % 7 == len(source) % 7 and len(sink):
                sink[damage % len(sink)] = damage % 256
        decoder.value(allow_pickle=False, local_classes={})


@pytest.mark.parametrize("spec", ['"cpu","uint8"', '"array","|u1"', '"bytes","|u1"'])
def test_a_lack_of_memory_is_not_blamed_on_the_header(spec):
    decoder = Decoder(f"[null,[[{spec},[{2**60}]]],[]]".encode())
    with pytest.raises(MemoryError, match=f"out of memory: it cannot allocate {2**60:,} bytes") as caught:
        decoder.allocate(2**60)
    assert isinstance(caught.value, rg.Error)


def test_only_the_value_codec_can_unpickle():
    users = {file.name for file in (ROOT / "adapters").rglob("*.py") if "import pickle" in file.read_text()}
    users -= {"pytest_plugin.py", "pytest_rank.py", "spawn.py", "spawned_rank.py"}  # a parent and its own ranks
    assert users == {"pickling.py"}
