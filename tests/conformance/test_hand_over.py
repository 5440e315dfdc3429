"""redistribute with plain groups and `out`, on ordinary tensors. tests/backends/test_dtensor.py has the DTensors."""

import dataclasses
import random
from collections import OrderedDict, deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import rankgroup as rg
from rankgroup import Layout, Partial, Replicate, Shard
from rankgroup._collectives.channel import Channel
from rankgroup._redistribute import plan, schedule

from ..layouts import MOVES, WORLD, numbered, pieces
from ..matrix import NATURAL, STATIC
from ..oracle import BULK, Pair, Record, assert_same, assert_usable, sample, tiny_limits

pytestmark = [pytest.mark.ranks(4, launchers=NATURAL), pytest.mark.tensors]


def weights(seed, shape=(3, 2), dtype=torch.float32):
    return sample(seed, shape, dtype)


def blank(shape=(3, 2), dtype=torch.float32, device=None):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.ranks(4, groups=STATIC, launchers=NATURAL)
def test_stages_are_merged_and_cut_again_and_a_shared_leaf_comes_from_the_first():
    me = rg.rank()
    value = {"model": {f"layer{me}": weights(me), "shared": weights(10 + me)}, "step": 10 + me, f"only{me}": "x"}
    out = {
        1: {"model": {"shared": blank(), "layer0": blank()}, "step": None, "only0": ""},
        3: {"model": {"shared": blank(), "layer1": blank(), "layer0": blank()}, "step": 0, "only1": ""},
    }.get(me)
    assert rg.redistribute(value, [1, 0], [3, 1], out=out) is out
    expected = {
        1: {"model": {"shared": weights(11), "layer0": weights(0)}, "step": 11, "only0": "x"},
        3: {"model": {"shared": weights(11), "layer1": weights(1), "layer0": weights(0)}, "step": 11, "only1": "x"},
    }
    assert_same(out, expected.get(me))
    assert_same(value["model"]["shared"], weights(10 + me))


def test_merged_stages_arrive_under_a_layout_and_gradients_return_to_every_copy():
    me = rg.rank()
    own, shared = weights(me, (4, 2)).requires_grad_(), weights(9, (4, 2)).requires_grad_()
    stage = OrderedDict({f"z{me}": own, "shared": shared, f"a{me}": np.arange(BULK + me)})
    value = [stage, {"even": None if me else 5, "odd": {"n": 7} if me else None}] if me < 2 else None
    dst = Layout([3, 2, 1], lambda path, ndim: Shard(int(path == (0, "z1")), [1, 1, 0] if "z1" in path else None))
    result = rg.redistribute(value, [0, 1], dst)

    def piece(key, whole):
        placed = Layout(dst.ranks, dst.placements((0, key), 2))
        return pieces(whole, placed).get(me, whole.new_empty(0))

    z0, z1, both = (piece(key, weights(seed, (4, 2))) for key, seed in (("z0", 0), ("z1", 1), ("shared", 9)))
    merged = OrderedDict(z0=z0, shared=both, a0=np.arange(BULK), z1=z1, a1=np.arange(BULK + 1))
    assert_same(result, [merged, {"even": 5, "odd": {"n": 7}}])
    sum(result[0][key].pow(2).sum() for key in ("z0", "z1", "shared")).backward()
    if me < 2:
        assert_same([own.grad, shared.grad], [2 * own, 2 * shared])


def test_out_of_any_dtype_stride_and_device_between_any_two_layouts():
    whole = weights(0, (7, 6))
    moves = [*MOVES, (Layout(WORLD, Partial()), Layout(WORLD, Replicate()))]
    makers = [
        blank,
        lambda shape: blank(shape[::-1], torch.bfloat16).T,
        lambda shape: blank((*shape, 2), torch.float64, "cpu")[..., 1],
        lambda shape: blank(shape, torch.complex64).conj(),
    ]
    with tiny_limits(chunk=600):
        for turn, (src, dst) in enumerate(moves):
            held = pieces(whole, src, rng=random.Random(turn)).get(rg.rank())
            value = None if held is None else [held, held.cpu()]
            wanted = pieces(whole, dst).get(rg.rank())
            chosen = [makers[(turn + rg.rank() + n) % 4] for n in range(2)]
            out = None if wanted is None else [make(wanted.shape) for make in chosen]
            result = rg.redistribute(value, src, dst, out=out)
            assert result is out or rg.rank() not in (*src.ranks, *dst.ranks)
            if out:
                assert_same(out, [make(wanted.shape).copy_(wanted) for make in chosen], f"{src} to {dst}")


@dataclasses.dataclass
class Trainer:
    weight: torch.Tensor
    settings: object


def test_other_leaves_are_replaced_in_every_container():
    def state(n):
        groups = [{"betas": (0.5 * n, weights(n)), "foreach": None if n else True}]
        return Trainer(weights(n), Record(Pair(n, groups), {1: np.full(BULK, n), (2, "b"): range(n)}))

    out = state(0) if rg.rank() > 1 else None
    kept = out and (out.weight, out.settings)
    work = rg.redistribute(state(3) if rg.rank() == 1 else None, [0, 1], [2, 3], out=out, async_op=True)
    assert work.wait() is out
    if out:
        assert_same(out, state(3))
        assert (out.weight is kept[0], out.settings is kept[1]) == (True, True)
    assert rg.redistribute((rg.rank(), 1), [2], None, out=(None, 0)) == (2, 1)


class Mirroring(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


@dataclasses.dataclass
class Aliased:
    logits: torch.Tensor

    def __post_init__(self):
        self.scores = self.logits


def test_attributes_follow_the_items():
    me = rg.rank()
    out = Mirroring(w=blank(), step=0)
    rg.redistribute(Mirroring(w=weights(me), step=7 + me), [0], WORLD, out=out)
    assert_same([out.w, out.step, out["step"]], [weights(0), 7, 7])
    merged = rg.redistribute(Mirroring(**{f"w{me}": weights(me)}), [0, 1], Layout(WORLD, Replicate()))
    assert_same(vars(merged), {"w0": weights(0), "w1": weights(1)})
    for src in ([0], Layout([0], Replicate())):
        result = rg.redistribute(None if me else Aliased(weights(0, (4, 2))), src, Layout(WORLD, Shard(0)))
        assert result.scores is result.logits
        assert_same(result.scores, weights(0, (4, 2))[me : me + 1])


def test_namespaces_and_deques_are_opened_unless_the_source_is_a_layout():
    me, kept = rg.rank(), (blank((4, 2)), blank((4, 2)), blank((4, 2)))
    value = SimpleNamespace(**{f"w{me}": weights(me, (4, 2))}, past=deque([weights(9, (4, 2)), 5]))
    out = SimpleNamespace(w0=kept[0], w1=kept[1], past=deque([kept[2], 0]))
    assert rg.redistribute(value, [0, 1], WORLD, out=out) is out
    assert_same([*kept, out.past[1]], [*(weights(seed, (4, 2)) for seed in (0, 1, 9)), 5])
    rows = Layout(WORLD, Shard(0))
    assert_same(rg.redistribute(value, [0, 1], rows).w1, weights(1, (4, 2))[me : me + 1])
    assert_same(rg.redistribute(value, Layout([0], Replicate()), rows).w0, weights(0, (4, 2)))


def test_a_module_is_refused_as_out():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"out is a Linear, which cannot be written into.*state_dict"):
        rg.redistribute(model, [0], WORLD, out=model)
    assert_usable()


def test_out_is_written_outside_autograd_and_may_be_an_inference_tensor():
    with torch.inference_mode():
        frozen = blank()
    out = [torch.nn.Parameter(blank()), frozen]
    value = [weights(rg.rank()).requires_grad_(), weights(5)]
    for dst in (WORLD, Layout(WORLD, Replicate())):
        rg.redistribute(value, [3], dst, out=out, async_op=True).wait()
        assert_same([out[0].data, frozen.clone(), out[0].grad_fn], [weights(3), weights(5), None])


@pytest.mark.ranks(1, 4, launchers=NATURAL)
def test_out_may_be_the_source():
    me, size = rg.rank(), rg.world_size()
    with tiny_limits(chunk=600):
        state = {"a": weights(me, (9, 9)), "b": weights(me + 4, (9, 9))}
        with mock.patch.object(torch.Tensor, "clone", side_effect=AssertionError("an unchanged tensor was copied")):
            rg.redistribute(state, [0], None, out=state)
        assert_same(state, {"a": weights(0, (9, 9)), "b": weights(4, (9, 9))})
        rg.redistribute(state, [0], None, out={"a": state["b"], "b": state["a"]})
        assert_same(state, {"a": weights(4, (9, 9)), "b": weights(0, (9, 9))})

        rows = weights(me, (9, 9))
        rg.redistribute(rows, Layout(None, Shard(0)), Layout(range(size)[::-1], Shard(0)), out=rows)
        assert_same(rows, weights(size - 1 - me, (9, 9)))
        total = weights(me)
        rg.redistribute(total, Layout(None, Partial()), Layout(None, Replicate()), out=total)
        assert_same(total, sum(map(weights, range(size))))


def test_a_tied_tensor_travels_once():
    def received(*arguments, **options):
        with mock.patch.object(Channel, "all_to_all", autospec=True, side_effect=Channel.all_to_all) as spy:
            result = rg.redistribute(*arguments, **options)
        return result, sum(each.nbytes for call in spy.call_args_list for each in call.args[2])

    tied, size = blank(), 24 * (rg.rank() > 1)
    out = {"head": tied.detach(), "embedding": tied.detach()}
    assert received({"embedding": weights(1), "head": weights(2)}, [0, 1], [2, 3], out=out)[1] == size
    assert_same(tied, weights(1) if size else blank())
    rg.redistribute({"head": weights(2)}, [0], WORLD, out=out, strict=False)
    assert_same(tied, weights(2))

    x = weights(3).requires_grad_()
    result, moved = received(None if rg.rank() else [x, x], [0], Layout([2, 3], Shard(1)))
    assert moved == size // 2
    if rg.rank() != 1:
        assert result[0] is result[1]
        (result[0] + 2 * result[1]).sum().backward()
    assert_same(x.grad, None if rg.rank() else blank() + 3)


def test_keys_that_only_one_side_has():
    value = {"both": weights(0), "gone": weights(1), "note": "new", **{f"old{n}": n for n in range(6)}}
    out = {"both": blank(), "gone": None, "note": "old", **({"extra": [blank()]} if rg.rank() == 3 else {})}
    words = (
        r"strict=False.*\n  ranks 0, 1: no destination has value\['gone'\], value\['old0'\], .* and 2 more"
        r"\n  rank 3: no source has out\['extra'\]\[0\]\n"
    )
    with pytest.raises(rg.MismatchError, match=words):
        rg.redistribute(value, [0, 1], [2, 3], out=out)
    assert_same([out["both"], out["note"]], [blank(), "old"])
    rg.redistribute(value, [0, 1], [2, 3], out=out, strict=False)
    if rg.rank() > 1:
        assert_same(out.pop("extra", None), [blank()] if rg.rank() == 3 else None)
        assert_same(out, {"both": weights(0), "gone": None, "note": "new"})


def test_keys_that_print_alike_stay_apart():
    keys = [torch.zeros(1), torch.zeros(1), object()]
    value = {key: numbered((2,)) + n for n, key in enumerate(keys)}
    result = rg.redistribute(value, Layout([0], Shard(0)), Layout(WORLD, Replicate()))
    assert [each.tolist() for each in result.values()] == [[0, 1], [1, 2], [2, 3]]


def test_a_repeated_hand_over_reuses_its_plan_and_notices_a_change():
    def plans(shape):
        out = {"w": blank(shape)}
        with (
            mock.patch.object(plan, "read_values", wraps=plan.read_values) as reading,
            mock.patch.object(schedule, "transfers", wraps=schedule.transfers) as scheduling,
        ):
            rg.redistribute({"w": weights(0, shape)}, [0, 1], [2, 3], out=out)
        assert_same(out["w"], weights(0, shape) if rg.rank() > 1 else blank(shape))
        return reading.called, scheduling.called

    assert [plans(shape) for shape in ((13, 1), (13, 1), (1, 13))] == [(True, True), (False, False), (True, True)]


ROWS = Layout([2, 3], Shard(0))
MISFITS = {
    "shape": (
        {},
        {3: blank((2, 3))},
        {},
        r"has the shape \[3, 2\], not \[2, 3\] \(at out\['w'\]\)(.*\n){3}  rank 3: out is",
    ),
    "piece": ({}, {2: blank((2, 2)), 3: blank((2, 2))}, {"dst": ROWS}, r"rank 3's piece .* has the shape \[1, 2\]"),
    "half a layout": ({}, {2: blank((2, 2)), 3: None}, {"dst": ROWS}, "also has pieces on rank 3"),
    "number in out": ({}, {2: 0.0}, {}, r"a tensor on one side only \(at out\['w'\]\)"),
    "number in value": ({0: 1.0, 1: 1.0}, {}, {}, "a tensor on one side only"),
    "number and tensor": ({1: 1.0}, {}, {}, r"only some of the pieces are tensors \(at value\['w'\]\)"),
    "copies": ({1: blank((1, 2))}, {}, {}, r"copies differ in shape; .* give src as a Layout \(at value\['w'\]\)"),
    "lists": ({0: [1], 1: [1, 2]}, {}, {}, r"only dicts .* value\['w'\].\n  rank 0: a sequence of 1\n"),
    "leaf and dict": ({1: {"a": 1}}, {}, {}, r"only dicts can be merged.*\n.*float32.*\n  rank 1: a dict"),
}


def test_what_does_not_fit_is_named_on_every_rank_before_anything_is_written():
    me = rg.rank()
    for values, outs, arguments, words in MISFITS.values():
        value = {"a": weights(0, ()), "w": values.get(me, weights(1))}
        out = {"a": blank(()), "w": outs.get(me, blank())}
        with pytest.raises(rg.MismatchError, match=words):
            rg.redistribute(value, **{"src": [0, 1], "dst": [2, 3], **arguments}, out=out)
        assert_same(out["a"], blank(()))
    with pytest.raises(rg.MismatchError, match="dst must be a Layout without out="):
        rg.redistribute(weights(0), [0, 1], [2, 3])
    with pytest.raises(rg.MismatchError, match="rank 2: passed out\n  rank 3: passed no out"):
        rg.redistribute(weights(0), [0, 1], ROWS, out=blank((2, 2)) if me == 2 else None)
    with pytest.raises(rg.MismatchError, match="disagree on strict"):
        rg.redistribute(weights(0), [0, 1], [2, 3], out=blank(), strict=me != 1)
    with pytest.raises(ValueError if me == 3 else rg.MismatchError, match=r"expanded .* \(at out\[0\]\)"):
        rg.redistribute([weights(0)], [0, 1, 2], [3], out=[blank((1, 2)).expand(3, 2)])
    with pytest.raises(ValueError, match="grad= needs a Layout"):
        rg.redistribute(weights(0), [0, 1], [2, 3], out=blank(), grad=Partial())
    with pytest.raises(rg.InvalidGroupError, match="redistribute: a group must be a list of ranks"):
        rg.redistribute(weights(0), 0, [2, 3], out=blank())
    assert_usable()
