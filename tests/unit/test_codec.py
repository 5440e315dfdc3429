import dataclasses
from collections import OrderedDict
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from rankgroup._transport import buffers
from rankgroup._values import encoding
from rankgroup._values.decoding import Decoder
from rankgroup._values.encoding import encode
from rankgroup._values.nest import MAX_DEPTH, Nest

from ..oracle import DTYPES, Pair, Record, assert_same, noise
from ..resources import python_calls

seeded = settings(max_examples=200, derandomize=True, database=None)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    tensor = noise(draw(st.integers(0, 99)), shape, draw(st.sampled_from(DTYPES)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


array_dtypes = numpy_strategies.scalar_dtypes() | numpy_strategies.unicode_string_dtypes(min_len=1)
arrays = numpy_strategies.arrays(array_dtypes, numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3))
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text() | st.binary()
leaves = plain | tensors() | arrays | arrays.map(np.transpose) | array_dtypes.flatmap(numpy_strategies.from_dtype)
keys = st.text(max_size=3) | st.integers() | st.none() | st.tuples(st.integers(), st.text(max_size=1))


def containers(children):
    mappings = st.dictionaries(keys, children, max_size=3)
    sequences = st.lists(children, max_size=3)
    return sequences | sequences.map(tuple) | mappings | mappings.map(OrderedDict)


def with_records(children):
    return containers(children) | st.builds(Pair, children, children) | st.builds(Record, children, children)


def carried(value, *, allow_pickle=True, chunk=7):
    """The value after a trip in chunks, as between two ranks."""
    message = encode(value, allow_pickle=allow_pickle).message()
    decoder = Decoder(message.header)
    decoder.allocate()
    for sent, place in zip(*(buffers.chunks(each.payload.host, chunk) for each in (message, decoder)), strict=True):
        buffers.unpack(buffers.packed(sent, torch.device("cpu")).clone(), place)
    return decoder.value(allow_pickle, {})


@seeded
@given(st.recursive(leaves, containers, max_leaves=8), st.integers(1, 200))
def test_plain_values_arrive_the_same_without_pickle(value, chunk):
    assert_same(carried(value, allow_pickle=False, chunk=chunk), value)


@seeded
@given(st.recursive(leaves, with_records, max_leaves=8))
def test_records_arrive_the_same_and_nests_rebuild_the_same(value):
    assert_same(carried(value, chunk=1000), value)
    nest = Nest(value)
    assert_same(nest.rebuild(nest.leaves), value)


@seeded
@given(st.dictionaries(keys, st.integers()).flatmap(lambda d: st.tuples(st.just(d), st.permutations(list(d)))))
def test_insertion_order_changes_neither_outline_nor_leaves(case):
    mapping, order = case
    first, second = Nest(mapping), Nest({key: mapping[key] for key in order})
    assert first.leaves == second.leaves
    assert first.outline(map(str, first.leaves)) == second.outline(map(str, second.leaves))


def test_equal_keys_match_whatever_their_type():
    assert Nest({1: 0, "a": 0}).outline("xy") == Nest({np.int8(1): 0, np.str_("a"): 0}).outline("xy")


def test_tensors_are_never_inside_a_pickle_nor_copied():
    tensor, parameter = torch.ones(10_000), torch.nn.Parameter(torch.ones(10_000))
    encoded = encode(SimpleNamespace(a=tensor, again=tensor, b=parameter), allow_pickle=True)
    *data, pickled = encoded.message().payload.host
    assert [each.data_ptr() for each in data] == [tensor.data_ptr(), parameter.data_ptr()]
    assert len(pickled) < 500


def test_deep_and_cyclic_values_fall_back_on_pickle():
    deep = torch.ones(1)
    for _ in range(MAX_DEPTH):
        deep = [deep]
    assert_same(carried(deep, allow_pickle=False), deep)
    assert_same(carried([deep]), [deep])
    with pytest.raises(TypeError, match="nested more than 64 deep"):
        encode([deep], allow_pickle=False)
    cycle = []
    cycle += [cycle, cycle]
    result = carried(cycle)
    assert result[0] is result[1] is result


def test_dtypes_that_have_no_text_are_pickled():
    from numpy._core._rational_tests import rational

    fractions, swapped = carried([np.array([rational(1, 3)]), np.ones(2, [("a", "i2"), ("b", "f8")])[["b", "a"]]])
    assert (fractions.dtype, fractions[0]) == (np.dtype(rational), rational(1, 3))
    assert (swapped.dtype.names, swapped.tolist()) == (("b", "a"), [(1.0, 1)] * 2)


def test_a_dict_whose_items_are_its_attributes_stays_so():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    original = Attributes(a=1)
    rebuilt = Nest(original).rebuild([2])
    assert (rebuilt.a, rebuilt["a"], original.a) == (2, 2, 1)


def test_a_local_record_that_the_receiver_lacks_is_named():
    class Local(Pair):
        pass

    with pytest.raises(TypeError, match=r"Local.*module level"):
        carried(Local(1, 2))


@pytest.mark.parametrize(
    "item",
    [float("nan"), -float("inf"), -0.0, -(10**4299), 2**64, "\ud800", "null", "é", None],
    ids=lambda item: ascii(item)[:9],
)
def test_a_dict_of_plain_items_arrives_the_same(item):
    assert_same(carried({"item": item, "other": 1.0}, chunk=1000), {"item": item, "other": 1.0})


def similar_items(children):
    """Containers that can be split into columns, beside those that cannot."""
    records = st.fixed_dictionaries({"a": children, "b": children}) | st.tuples(children, children)
    repeated = st.lists(children, min_size=1, max_size=2).map(lambda items: items * 2)
    return containers(children) | st.lists(records, max_size=3) | repeated


@seeded
@given(st.recursive(leaves, similar_items, max_leaves=12), st.integers(1, 3))
def test_columns_arrive_the_same(value, many):
    with mock.patch.object(encoding, "MANY", many):
        assert_same(carried(value, allow_pickle=False, chunk=1000), value)


MANY_ITEMS = {
    "accented strings": lambda n: f"é{n}",
    "ints": lambda n: n << 40,
    "floats or None": lambda n: [n / 7, None, float("nan")][n % 3],
    "short bytes": lambda n: b"%d" % n,
    "NumPy scalars": np.float32,
    "two kinds of NumPy scalar": lambda n: [np.float16, np.int64][n % 2](n),
    "dicts": lambda n: {"id": n, "score": np.float64(n), "label": "cat"},
    "dicts with keys that are equal": lambda n: {[1, True, 1.0][n % 3]: n},
    "dicts in two orders": lambda n: dict([("a", n), ("b", None)][:: 1 if n % 2 else -1]),
    "tuples": lambda n: (n, str(n), [n]),
    "ragged lists": lambda n: [n] * (n % 5),
}


@pytest.mark.parametrize("kind", MANY_ITEMS)
def test_many_plain_items_need_no_pickle_and_no_call_for_each(kind):
    def calls(count):
        value = [*map(MANY_ITEMS[kind], range(count))]
        assert_same(carried(value, allow_pickle=False, chunk=1 << 20), value)
        return len(python_calls(lambda: carried(value, allow_pickle=False, chunk=1 << 20)))

    assert calls(2000) < calls(500) + 100


def test_items_that_have_no_packed_form():
    for odd in (2**64, "\ud800", b"x" * 5000):
        value = [odd, *[type(odd)()] * encoding.MANY, *(odd[:n] for n in range(200) if type(odd) is bytes)]
        assert_same(carried(value, allow_pickle=False, chunk=1000), value)


def test_a_long_list_that_holds_itself_falls_back_on_pickle():
    cycle = []
    cycle += [cycle] * encoding.MANY
    result = carried(cycle, chunk=1000)
    assert result[0] is result[-1] is result


@pytest.mark.parametrize("count", [2, encoding.MANY])
@pytest.mark.parametrize(
    "shared",
    [torch.ones(9000), np.ones(9000), b"x" * 9000, "x" * 9000, bytearray(9000), OrderedDict(a="é" * 4000)],
    ids=lambda each: type(each).__name__,
)
def test_what_is_listed_again_travels_once_without_pickle(shared, count):
    def size(value):
        message = encode(value, allow_pickle=False).message()
        return len(message.header) + buffers.length(message.payload.host)

    result = carried([shared] * count, allow_pickle=False, chunk=1 << 20)
    assert_same(result[0], shared)
    assert all(each is result[0] for each in result)
    assert size([shared] * count) < size([shared]) + 4000


def test_a_parameter_stays_one_only_where_an_object_holds_it():
    model, alone = torch.nn.Linear(1, 1), torch.nn.Parameter(torch.ones(1))
    result = carried({"weight": model.weight, "record": Record(model.bias, alone), "model": model})
    assert result["weight"] is result["model"].weight
    assert result["record"].first is result["model"].bias
    assert [type(result["weight"]), type(result["record"].second)] == [torch.nn.Parameter, torch.Tensor]


@dataclasses.dataclass
class Training:
    parameters: list

    def __post_init__(self):
        self.optimizer = torch.optim.SGD(self.parameters, lr=1.0)


@dataclasses.dataclass(eq=False)
class Layer(torch.nn.Module):
    width: int

    def __post_init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(self.width))


def test_a_parameter_stays_one_where_a_containers_attribute_holds_it_or_the_container_is_a_module():
    layer = Layer(1)
    training, layer, weight = carried([Training([torch.nn.Parameter(torch.ones(1))]), layer, layer.weight])
    training.parameters[0].backward()
    training.optimizer.step()
    assert (training.parameters[0].item(), type(weight), weight is layer.weight) == (0, torch.nn.Parameter, True)


def test_long_bytes_are_neither_copied_to_be_sent_nor_once_received():
    data = bytes(range(256)) * 100
    message = encode(data, allow_pickle=False).message()
    decoder = Decoder(message.header)
    decoder.allocate()
    decoder.payload.copy_from(message.payload)
    result = decoder.value(False, {})
    assert_same(result, data)
    for each, payload in [(data, message.payload), (result, decoder.payload)]:
        assert payload.host[0].data_ptr() == np.frombuffer(each, np.uint8).ctypes.data
