"""No container comes back half updated."""

import dataclasses
import functools
import pickle
from collections import OrderedDict, UserDict, deque
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch
from torch.utils import _pytree

import rankgroup as rg
from rankgroup._values.nest import Nest

from ..oracle import Pair, assert_same


class InInit(dict):
    def __init__(self, loss):
        super().__init__(loss=loss)
        self.loss = loss


@dataclasses.dataclass
class InPostInit(OrderedDict):
    loss: object = None

    def __post_init__(self):
        self["loss"] = self.loss


class InSlots(dict):
    __slots__ = ("loss", "unset")

    def __init__(self, loss):
        super().__init__(loss=loss)
        self.loss = loss


class BehindProperty(UserDict):
    loss = property(lambda self: self._loss)

    def __init__(self, loss):
        super().__init__(loss=loss)
        self._loss = loss


class Cached(dict):
    loss = functools.cached_property(lambda self: self["loss"] + 0)

    def __init__(self, loss):
        super().__init__(loss=loss)
        assert self.loss == loss


class InAnotherDict(dict):
    loss = property(lambda self: self._data["loss"])

    def __init__(self, loss):
        super().__init__(loss=loss)
        self._data = {"loss": loss}


class Box:
    def __init__(self, label, **items):
        self.label, self.items = label, items


_pytree.register_pytree_node(
    Box,
    lambda box: (list(box.items.values()), list(box.items)),
    lambda items, names: Box("rebuilt", **dict(zip(names, items, strict=True))),
)


@dataclasses.dataclass
class Exported:
    first: object
    second: object = None


torch.export.register_dataclass(Exported, serialized_type_name="tests.Exported")


@dataclasses.dataclass
class Counted:
    weight: object
    extra: object


class Tagged(dict):
    pass


_pytree.register_pytree_node(Counted, lambda c: ([c.weight], c.extra), lambda items, extra: Counted(*items, extra))
_pytree.register_pytree_node(
    Tagged, lambda d: ([*d.values()], [*d]), lambda items, keys: Tagged(zip(keys, items, strict=True))
)


def tripled(value, **options):
    nest = Nest(value, **options)
    return nest.rebuild(leaf if leaf is None else 3 * leaf for leaf in nest.leaves)


@pytest.mark.parametrize("loss", [1, 1.5, torch.ones(())], ids=["int", "float", "tensor"])
@pytest.mark.parametrize("kind", [InInit, InPostInit, InSlots, BehindProperty, Cached, InAnotherDict])
def test_an_attribute_that_mirrors_an_item_holds_the_result(kind, loss):
    for original in (kind(loss), pickle.loads(pickle.dumps(kind(loss)))):
        result = tripled(original)
        assert type(result) is kind
        assert (result["loss"], result.loss, original["loss"], original.loss) == (3 * loss, 3 * loss, loss, loss)


def test_mirrors_under_other_names_and_inside_attributes():
    x, parts = torch.ones(1), {"count": 1}
    original = InInit(x)
    original["parts"] = parts
    original.alias, original.listed, original.inner, original.version, original.log = x, [(x, 1)], parts, 1, [1]
    result = tripled(original)
    assert result.alias is result.listed[0][0] is result["loss"]
    assert result.inner is result["parts"]
    assert (result.version, result.listed[0][1], result.log) == (1, 1, [1])
    assert original.listed[0][0] is x


def test_a_key_that_is_also_the_name_of_the_storage():
    assert tripled(UserDict(data=1, other=2)).data == {"data": 3, "other": 6}


def test_records_and_sequences_with_mirrors():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Slotted:
        x: object

    class Named(Pair):
        pass

    class Listed(list):
        pass

    x = torch.ones(1)
    named, listed = Named(x, 2), Listed([x])
    named.first, named.label, listed.first = x, "kept", x
    slotted, named, listed = tripled([Slotted(2), named, listed])
    assert (slotted, named.first, named.label, listed.first) == (Slotted(6), 3, "kept", 3)


def test_namespaces_and_deques_are_containers():
    result = tripled([SimpleNamespace(b=1, a=2), deque([1, 2], maxlen=5)])
    assert (result, result[1].maxlen) == ([SimpleNamespace(b=3, a=6), deque([3, 6])], 5)
    assert Nest(SimpleNamespace(b=1, a=2)).leaves == Nest(SimpleNamespace(a=2, b=1)).leaves


def test_a_registered_type_is_matched_by_name_and_built_by_its_own_function():
    result = tripled(Box("given", b=1, a=2))
    assert_same((result.label, result.items), ("rebuilt", {"b": 3, "a": 6}))
    assert Nest(Box("", b=1, a=2)).leaves == Nest(Box("", a=2, b=1)).leaves
    assert Nest(Box("", b=1, a=2)).place(1) == "value.b"


def test_a_registered_dataclass_keeps_its_empty_fields_and_other_attributes():
    original = Exported(1)
    original.label = "kept"
    assert Nest(original).leaves == [1, None]
    assert vars(tripled(original)) == {"first": 3, "second": None, "label": "kept"}


def test_registering_a_dataclass_or_a_dict_hides_no_number_and_loses_no_attribute():
    tagged = Tagged(a=1)
    tagged.tag = "kept"
    assert tripled([Counted(1, 2), Counted(1, "label")]) == [Counted(3, 6), Counted(3, "label")]
    assert (tripled(tagged), tripled(tagged).tag) == ({"a": 3}, "kept")


def test_objects_can_be_left_whole():
    objects = [SimpleNamespace(a=1), deque([1]), Box("", a=1)]
    assert Nest(objects, open_objects=False).leaves == objects
    assert tripled(InInit(1), open_objects=False).loss == 3


def test_slots_alone_do_not_make_a_container():
    with pytest.raises(TypeError, match=r"a Fraction cannot be reduced.*pytree"):
        rg.all_reduce(Fraction(1, 2))
