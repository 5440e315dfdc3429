"""Members that disagree all find out at that call, and the group goes on."""

import re
import threading
import warnings

import numpy as np
import pytest
import torch

import rankgroup as rg

from ..matrix import STATIC
from ..oracle import BULK, assert_usable

pytestmark = [pytest.mark.ranks(4), pytest.mark.basic]

ONES, MANY = torch.ones(4), torch.ones(BULK)

# name: what most members call, what rank 2 calls, and what the message must show
CASES = {
    "collective": (lambda: rg.all_reduce(ONES), lambda: rg.all_gather(ONES), ["all_reduce(", "all_gather("]),
    "barrier": (lambda: rg.broadcast(MANY), rg.barrier, ["the collective", "broadcast(", "barrier("]),
    "op": (lambda: rg.all_reduce(ONES), lambda: rg.all_reduce(ONES, "max"), ["on op", "op=sum", "op=max"]),
    "dtype": (lambda: rg.all_reduce(MANY), lambda: rg.all_reduce(MANY.int()), ["float32[", "int32["]),
    "size": (lambda: rg.all_reduce(ONES), lambda: rg.all_reduce(MANY), ["float32[4]", f"float32[{BULK}]"]),
    "shape": (lambda: rg.all_reduce(ONES), lambda: rg.all_reduce(ONES.view(2, 2)), ["float32[2, 2]"]),
    "key": (lambda: rg.all_reduce({"a": 1}), lambda: rg.all_reduce({"b": 1}), ["{'a': number}", "{'b': number}"]),
    "container": (lambda: rg.all_reduce([1]), lambda: rg.all_reduce((1,)), ["[number]", "(number)"]),
    "leaf type": (lambda: rg.all_reduce(ONES), lambda: rg.all_reduce(np.ones(4, "f")), ["numpy float32[4]"]),
    "one leaf of many": (
        lambda: rg.all_reduce([ONES] * 9000),
        lambda: rg.all_reduce([ONES] * 5000 + [ONES.double()] + [ONES] * 3999),
        ["float64[4]"],
    ),
    "src": (lambda: rg.broadcast(1, 0), lambda: rg.broadcast(1, 2), ["src=0", "src=2"]),
    "scatter src": (lambda: rg.scatter(["a", "b", "c", "d"], 1), lambda: rg.scatter(None, 3), ["src=1", "src=3"]),
    "reduce dst": (lambda: rg.reduce(1, 0), lambda: rg.reduce(1, 1), ["dst=0", "dst=1"]),
    "gather dst": (lambda: rg.gather(1, 0), lambda: rg.gather(1, 1), ["dst=0", "dst=1"]),
    "order": (lambda: rg.all_gather(1), lambda: rg.all_gather(1, group=[3, 2, 1, 0]), ["order", "[3, 2, 1, 0]"]),
    "deterministic": (lambda: rg.all_reduce(MANY), lambda: rg.all_reduce(MANY, deterministic=True), ["deterministic"]),
    "sizes": (lambda: rg.reduce_scatter(ONES), lambda: rg.reduce_scatter(ONES, sizes=[4, 0, 0, 0]), ["[4, 0, 0, 0]"]),
    "dim": (lambda: rg.all_gather(ONES), lambda: rg.all_gather(ONES, dim=0), ["dim=None", "dim=0"]),
    "in place": (lambda: rg.broadcast_(ONES), lambda: rg.broadcast_(torch.ones(5)), ["float32[5]"]),
    "missing gradient": (lambda: rg.all_reduce_([torch.ones(1)]), lambda: rg.all_reduce_([None]), ["[None]"]),
    "joined dtype": (lambda: rg.gather(MANY, dim=0), lambda: rg.gather(ONES.int(), dim=0), ["int32[4]"]),
    "joined shape": (
        lambda: rg.all_gather({"x": ONES.view(2, 2)}, dim=0),
        lambda: rg.all_gather({"x": ONES.view(1, 4)}, dim=0),
        ["value['x']", "float32[2, 2]", "float32[1, 4]"],
    ),
    "joined structure": (lambda: rg.gather([1], dim=0), lambda: rg.gather([1, 2], dim=0), ["[*]", "[*, *]"]),
}


@pytest.mark.parametrize("case", CASES)
def test_every_member_learns_what_each_passed(case):
    usual, odd, fragments = CASES[case]
    with pytest.raises(rg.MismatchError) as caught:
        (odd if rg.rank() == 2 else usual)()
    message = str(caught.value)
    for fragment in ["ranks 0, 1, 3: ", "rank 2: ", *fragments]:
        assert fragment in message
    assert len(message) < 1000
    assert_usable()


@pytest.mark.ranks(3, 4, groups=STATIC)
def test_a_mismatch_on_a_subgroup_names_world_ranks_and_lines():
    ranks = [3, 1, 2] if rg.world_size() == 4 else [2, 1]
    if rg.rank() in ranks:
        with pytest.raises(rg.MismatchError) as caught:
            rg.all_reduce(torch.ones(1 + (rg.rank() == 2)), group=ranks)
        assert re.match(rf"all_reduce #\d+ on {re.escape(str(ranks))}", str(caught.value))
        assert re.search(r"rank 2: all_reduce\(value=float32\[2\].*, at test_mismatches.py:\d+", str(caught.value))
        assert_usable(ranks)
    assert_usable()


def quantised():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch is retiring them
        return torch.quantize_per_tensor(ONES, 0.1, 0, torch.qint8)


def holds_itself():
    cycle = []
    cycle.append(cycle)
    return cycle


# name: the collective, its good arguments, its bad ones, the error, and what that must say
REFUSALS = {
    "sparse": ("all_reduce", [ONES], lambda: [ONES.to_sparse()], TypeError, "to_dense"),
    "sparse in an object": ("all_gather", [1], lambda: [{ONES.to_sparse()}], TypeError, "to_dense"),
    "quantised": ("all_gather", [ONES], lambda: [quantised()], TypeError, "dequantize"),
    "meta": ("all_reduce_", [ONES.clone()], lambda: [ONES.to("meta")], TypeError, "to_empty"),
    "unpicklable": ("all_gather", [1], lambda: [threading.Lock()], TypeError, "cannot be pickled"),
    "string": ("all_reduce", [{"a": 1}], lambda: [{"a": "1"}], TypeError, "at value['a']"),
    "none": ("reduce", [1], lambda: [None], TypeError, "NoneType cannot be reduced"),
    "float8": ("all_reduce", [ONES], lambda: [ONES.to(torch.float8_e5m2)], TypeError, "float8_e5m2"),
    "complex max": ("all_reduce", [ONES, "max"], lambda: [ONES * 1j, "max"], TypeError, "have no max"),
    "complex number min": ("all_reduce", [1, "min"], lambda: [1j, "min"], TypeError, "have no min"),
    "masked array": ("all_reduce", [1], lambda: [np.ma.array([1])], TypeError, "MaskedArray"),
    "huge int": ("all_reduce", [1], lambda: [2**63], OverflowError, "int64"),
    "cycle": ("all_reduce", [1], lambda: [holds_itself()], TypeError, "holds itself"),
    "number in place": ("broadcast_", [ONES.clone()], lambda: [[1.0]], TypeError, "in place"),
    "short list": ("all_to_all", [[1] * 4], lambda: [[1] * 3], ValueError, "must hold 4 values"),
    "no list": ("scatter", [None, 2], lambda: [None, 2], TypeError, "one value for each member"),
    "op": ("all_reduce", [1], lambda: [1, "median"], ValueError, "got 'median'"),
    "bitwise op": ("all_reduce", [1], lambda: [1, torch.distributed.ReduceOp.BXOR], ValueError, "BXOR"),
    "root": ("broadcast", [1], lambda: [1, 4], rg.InvalidGroupError, "src must be a world rank in the group"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_is_quoted_to_the_other_members(case):
    name, good, bad, error, reason = REFUSALS[case]
    refused = rg.rank() == 2
    with pytest.raises(error if refused else rg.MismatchError, match=re.escape(reason)) as caught:
        getattr(rg, name)(*(bad() if refused else good))
    assert str(caught.value).startswith(name)
    assert refused or f"rank 2: {name} raised {error.__name__}" in str(caught.value)
    assert_usable()


@pytest.mark.ranks(1, 3, 4, groups=STATIC)
def test_bad_arguments_on_every_member():
    count = rg.world_size()
    calls = [
        (ValueError, lambda: rg.all_reduce(1, None)),
        (ValueError, lambda: rg.all_reduce(1, [0, 2])),
        *[(rg.InvalidGroupError, lambda root=root: rg.gather(1, root)) for root in (count, -1, 0.0, True, "0")],
        *[(ValueError, lambda timeout=timeout: rg.barrier(timeout=timeout)) for timeout in (0, -1, float("nan"))],
        (TypeError, lambda: rg.barrier(timeout="1")),
        (TypeError, lambda: rg.all_gather(ONES, dim=0.0)),
        (TypeError, lambda: rg.all_gather("text", dim=0)),
        (ValueError, lambda: rg.all_gather(ONES, dim=1)),
        (ValueError, lambda: rg.reduce_scatter(ONES, dim=-2)),
        (ValueError, lambda: rg.reduce_scatter(ONES, sizes=[5] * count)),
        (ValueError, lambda: rg.reduce_scatter(ONES, sizes=[4] + [0] * count)),
        (ValueError, lambda: rg.reduce_scatter(ONES, sizes=[5, -1, 0, 0][:count])),
        (TypeError, lambda: rg.all_to_all(dict.fromkeys(range(count)))),
        (TypeError, lambda: rg.all_reduce_({ONES})),
        (TypeError, lambda: rg.all_reduce("text", async_op=True)),
    ]
    for error, call in calls:
        with pytest.raises(error):
            call()
    assert_usable()


def test_a_root_is_never_read_as_a_position():
    with pytest.raises(rg.InvalidGroupError, match=r"src must be a world rank in the group \[3, 1, 2\], got 0"):
        rg.broadcast(1, src=0, group=[3, 1, 2])
    if rg.rank() > 0:
        assert_usable([3, 1, 2])


@pytest.mark.ranks(4, init={"checks": False}, restart=True)
def test_without_checks_a_refusal_still_frees_the_peers():
    with pytest.raises(rg.InvalidGroupError):
        rg.broadcast_(MANY, src=7)
    assert_usable()
    refused = rg.rank() == 2
    with pytest.raises(TypeError if refused else rg.PeerFailedError, match="to_dense"):
        rg.all_reduce_(MANY.to_sparse() if refused else MANY.clone())


def test_the_leaf_that_differs_is_named():
    tensors = [torch.ones(4 + (index == 37 and rg.rank() == 2)) for index in range(60)]
    for function in (rg.all_reduce, rg.all_reduce_, rg.broadcast_):
        with pytest.raises(rg.MismatchError, match="value=<60 leaves>") as caught:
            function(tensors)
        assert "value[37] is float32[4] on ranks 0, 1, 3, and float32[5] on rank 2." in str(caught.value)
    with pytest.raises(rg.MismatchError) as caught:
        rg.all_reduce({"train": {"loss": 1.0, **({} if rg.rank() == 1 else {"top1": 0.5})}})
    assert "value['train']['top1'] is number on ranks 0, 2, 3, and missing on rank 1." in str(caught.value)
