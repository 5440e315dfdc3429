import dataclasses
import threading
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rankgroup as rg

from ..internals import harness
from ..oracle import BULK, DTYPES, Pair, Record, assert_same, assert_usable, noise, reduced, sample

pytestmark = [pytest.mark.ranks(1, 4), pytest.mark.transport, pytest.mark.tensors]

VIEWS = {
    "transposed": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "column": lambda x: torch.stack([x * 0, x, x * 0], -1)[..., 1],
    "offset": lambda x: torch.cat([x * 0, x])[len(x) :],
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "conjugate": lambda x: x.conj().resolve_conj().conj(),
    "negative": lambda x: (-x)._neg_view(),
}


def everyone():
    return range(rg.world_size())


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (5, 7), (BULK // 64,)], ids=str)
def test_every_dtype_moves_bit_for_bit(shape):
    def value(rank):
        return [noise(rank, shape, dtype) for dtype in DTYPES]

    last = rg.world_size() - 1
    assert_same(rg.all_gather(value(rg.rank())), [value(rank) for rank in everyone()])
    assert_same(rg.broadcast(value(rg.rank()), last), value(last))
    assert_same(rg.broadcast_(value(rg.rank()), last), value(last))


@pytest.mark.parametrize("rows", [2, BULK // 400], ids=["small", "bulk"])
@pytest.mark.parametrize("view", VIEWS)
def test_strides_never_matter(view, rows):
    inputs = [sample(rank, (rows, 3, 4, 5), torch.complex64) for rank in everyone()]
    dense = inputs[rg.rank()]
    mine = VIEWS[view](dense) if rg.rank() % 2 == 0 else dense.clone()  # a view on some ranks only
    total = reduced(inputs, "sum")
    assert_same(rg.all_reduce(mine), total)
    assert_same(rg.all_gather(mine, dim=1), torch.cat(inputs, 1))
    assert_same(mine, dense)
    rg.all_reduce_(mine)
    assert_same(mine, total)


def test_expanded_tensors_and_lone_strided_elements():
    def value(factor):
        grid = torch.arange(6.0).view(2, 3) * factor
        return [grid[:, :1].expand(2, 4), grid[:1, 1], grid[1, 2], grid.view(-1).unfold(0, 3, 1)]

    assert_same(rg.all_reduce(value(rg.rank() + 1)), value(sum(everyone()) + rg.world_size()))
    assert_same(rg.all_gather(value(rg.rank() + 1)), [value(rank + 1) for rank in everyone()])


def test_a_reduction_keeps_structure_and_types():
    local = namedtuple("local", "only")

    def value(n):
        tensor = torch.tensor([n, 2 * n])
        return {
            "record": Record(Pair(tensor, [float(n), ()]), {}),
            7: (n, [np.float32(n)], local(n)),
            "mappings": [OrderedDict(b=n, a=tensor), defaultdict(list, z=n), Counter(word=n)],
            ("tuple", 1): torch.return_types.max([tensor, tensor]),
        }

    result = rg.all_reduce(value(rg.rank() + 1))
    assert_same(result, value(sum(everyone()) + rg.world_size()))
    assert result["mappings"][1].default_factory is list
    assert_same(rg.all_reduce({}), {})


class Mirrored(dict):
    def __init__(self, loss):
        super().__init__(loss=loss)
        self.loss = loss


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


def test_containers_are_updated_whole():
    size, n = rg.world_size(), rg.rank() + 1
    total, counts = sum(everyone()) + size, torch.arange(1, size + 1)
    value = [Mirrored(n), SimpleNamespace(x=torch.tensor([n])), deque([n], maxlen=3)]
    mirrored, namespace, queue = rg.all_reduce(value)
    assert_same((mirrored["loss"], mirrored.loss, namespace.x), (total, total, torch.tensor([total])))
    assert (queue, queue.maxlen, value[0].loss) == (deque([total]), 3, n)
    mirrored, namespace, queue = rg.all_gather(value, dim=0)
    assert_same([mirrored["loss"], mirrored.loss, queue[0], namespace.x], [*[counts.cpu()] * 3, counts])
    mirrored = rg.all_gather(Mirrored(0.5) if rg.rank() == 0 else None, dim=0)
    assert mirrored.loss is mirrored["loss"]
    assert_same(rg.all_reduce_(value[1]).x, torch.tensor([total]))
    assert_same(torch.cat([each.x for each in rg.all_gather(Slotted(torch.tensor([n])))]), counts)


def test_what_is_one_object_arrives_as_one():
    def training():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"weight": model.weight, "model": model, "optimizer": optimizer, "schedule": schedule}

    def train(state):
        for _ in range(2):
            state["model"](torch.ones(2)).backward()
            state["optimizer"].step()
            state["schedule"].step()
        return state["model"].state_dict()

    state = rg.broadcast(training() if rg.rank() == 0 else None)
    assert state["weight"] is state["model"].weight
    assert state["schedule"].optimizer is state["optimizer"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Seems like `optimizer.step")  # after any pickle: it loses its wrapper
        assert_same(train(state), train(training()))


def test_many_small_items():
    def value(rank):
        rows = [{"id": n, "name": f"é{n}", "score": np.float32(n), "pair": (n, None)} for n in range(200 + rank)]
        return [rows, dict.fromkeys(range(200), rank)]

    assert_same(rg.all_gather(value(rg.rank())), [value(rank) for rank in everyone()])


def test_dicts_are_matched_by_key():
    keys = ["a", "b", 3, "d"]
    weights = {"a": 1, "b": 10, 3: 100, "d": 1000}
    order = keys[rg.rank() :] + keys[: rg.rank()]
    value = {key: torch.tensor([weights[key]]) for key in order}
    count = rg.world_size()
    assert_same(rg.all_reduce(value), {key: value[key] * count for key in order})
    assert_same(rg.all_gather(value, dim=0), {key: value[key].repeat(count) for key in order})
    assert_same(rg.all_reduce_(value), {key: torch.tensor([weights[key] * count]) for key in order})


@pytest.mark.only_on("cpu", "cuda")  # the fake accelerator has no sparse tensors, and cannot resize storage
def test_results_own_their_memory():
    value = {"x": torch.ones(4), "y": torch.ones(3, dtype=torch.int8), "array": np.ones(4), "list": [1]}
    count = rg.world_size()
    results = [
        rg.all_reduce(value),
        rg.reduce_scatter(value),
        rg.broadcast(value),
        *rg.all_gather(value),
        rg.all_gather(value, dim=0),
        rg.scatter([value] * count),
        *rg.all_to_all([value] * count),
    ]
    for result in results:
        assert result["x"].untyped_storage().nbytes() == result["x"].nbytes
        result["x"].resize_(100).fill_(-1)
        result["array"].fill(-1)
        result["list"].clear()
    assert_same(value, {"x": torch.ones(4), "y": torch.ones(3, dtype=torch.int8), "array": np.ones(4), "list": [1]})
    value["x"].resize_(100)  # raises if its storage was ever lent to NumPy


def test_anything_picklable_moves():
    def value(rank):
        leaves = [None, "é\ud800" * rank, b"\x00" * rank, 10**40 + rank, -0.0, 2j, Fraction(rank, 3), {rank}]
        arrays = [np.array(["a", "bc"]), np.datetime64(18262 + rank, "D"), np.ones(2, "i2,f8")]
        return {"leaves": leaves, "arrays": arrays, None: Record(Pair(sample(rank, (2,)), rank), np.arange(rank))}

    assert_same(rg.all_gather(value(rg.rank())), [value(rank) for rank in everyone()])


def test_records_defined_in_a_function_are_gathered():
    @dataclasses.dataclass
    class Local:
        x: torch.Tensor

    assert_same(rg.all_gather(Local(torch.tensor(rg.rank()))), [Local(torch.tensor(rank)) for rank in everyone()])


def test_modules_and_state_dicts_move_whole():
    torch.manual_seed(rg.rank())
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    holder, state = rg.broadcast((SimpleNamespace(model=model), model.state_dict()))
    torch.manual_seed(0)
    expected = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    assert_same(state, expected.state_dict())
    assert state._metadata == expected.state_dict()._metadata
    assert_same(list(holder.model.parameters()), list(expected.parameters()))


@pytest.mark.ranks(1, 4, init={"allow_pickle": False})
def test_without_pickle():
    def value(rank):
        return {"a": [torch.tensor(rank), np.arange(rank), np.int8(1), 1.5, 10**30, 1j], 2: ("é", b"b", None, True)}

    assert_same(rg.all_gather(value(rg.rank())), [value(rank) for rank in everyone()])
    assert_same(rg.all_reduce(Pair(1, 1)), Pair(rg.world_size(), rg.world_size()))
    for refused in (Fraction(1, 2), {1}, np.array([None]), threading.Lock()):
        with pytest.raises(TypeError, match="allow_pickle is False"):
            rg.all_gather([refused])
    assert_usable()


class Tripwire:
    loaded = False

    def __reduce__(self):
        return setattr, (Tripwire, "loaded", True)


@pytest.mark.ranks(4, init=None)
def test_a_rank_without_pickle_loads_none_that_a_peer_sends():
    rg.init(allow_pickle=harness.number != 2)
    Tripwire.loaded = False
    if rg.rank() == 2:
        with pytest.raises(TypeError, match="allow_pickle is False"):
            rg.broadcast(None, src=0)
    else:
        rg.broadcast(Tripwire(), src=0)
    assert Tripwire.loaded == (rg.rank() != 2)
    assert_usable()


@pytest.mark.only_on("cpu")  # it expects CPU results, or a message that describes them
def test_torch_modes_do_not_matter():
    count = rg.world_size()
    with torch.device("meta"):
        ones = torch.ones(BULK, device="cpu")
        results = rg.all_reduce([ones, np.ones(2)], "max"), rg.all_gather(1, dim=0), rg.broadcast([ones, b"x"])
    assert_same(results, ([ones, np.ones(2)], torch.ones(count, dtype=torch.int64), [ones, b"x"]))
    with torch.autocast("cpu"):
        assert_same(rg.all_gather(torch.ones(1).half(), dim=0), torch.ones(count).half())
    with torch.inference_mode():
        frozen = torch.ones(3, 2).T
        work = rg.all_reduce_(frozen, async_op=True)
        results = rg.all_reduce([ones.clone(), ones.half()], "max"), rg.all_gather(ones.clone()), rg.broadcast(ones)
    assert_same(results, ([ones, ones.half()], [ones] * count, ones))
    assert_same(work.wait(), torch.full((2, 3), float(count)))
