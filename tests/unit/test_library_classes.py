"""The containers of transformers and tensordict. They are slow to import, so by default the ranks are threads."""

import pytest
import torch

import rankgroup as rg

from .. import in_process
from ..matrix import NATURAL
from ..oracle import assert_same


def mine():
    return torch.full((2, 3), rg.rank() + 1.0)


def total():
    return torch.full((2, 3), float(sum(range(rg.world_size() + 1))))


def joined(dim):
    return torch.cat([torch.full((2, 3), rank + 1.0) for rank in range(rg.world_size())], dim)


def model_output():
    from transformers.modeling_outputs import CausalLMOutput

    x = mine().requires_grad_()
    output = CausalLMOutput(loss=x.mean(), logits=x, hidden_states=(x * 1,))
    output["extra"] = rg.rank() + 1
    result = rg.all_reduce(output)
    assert type(result) is CausalLMOutput
    assert (list(result), result.attentions) == (list(output), None)
    assert all(getattr(result, key) is result[key] for key in result)
    assert_same((result.logits, result.hidden_states, result.extra), (total(), (total(),), int(total()[0, 0])))
    assert output.loss == rg.rank() + 1
    result.logits.sum().backward()
    assert x.grad.unique().tolist() == [rg.world_size()]
    for moved, expected in [(rg.all_gather(output, dim=0), joined(0)), (rg.broadcast(output), torch.ones(2, 3))]:
        assert moved.logits is moved["logits"]
        assert_same(moved.logits, expected)


def batch_encoding():
    from transformers import BatchEncoding

    batch = BatchEncoding({"input_ids": mine().long(), "attention_mask": mine().bool()})
    result = rg.all_gather(batch, dim=0)
    assert type(result) is BatchEncoding
    assert result.input_ids is result["input_ids"]
    assert_same(result.data, {"input_ids": joined(0).long(), "attention_mask": joined(0).bool()})
    assert_same(rg.all_reduce(batch).input_ids, total().long())
    assert_same(batch.input_ids, mine().long())


def tensor_dict():
    from tensordict import TensorDict

    items = [("a", mine()), ("inner", {"b": -mine()})]
    value = TensorDict(dict(items[:: 1 if rg.rank() % 2 else -1]), batch_size=[2])
    for result, expected in [
        (rg.all_reduce(value), total()),
        (rg.all_gather(value, dim=0), joined(0)),
        (rg.all_gather(value if rg.rank() == 0 else None, dim=0), torch.ones(2, 3)),
        (rg.broadcast(value), torch.ones(2, 3)),
        (rg.all_reduce_(value.clone()), total()),
    ]:
        assert (type(result), result.batch_size) == (TensorDict, expected.shape[:1])
        assert_same((result["a"], result["inner", "b"]), (expected, -expected))
    assert_same(value["a"], mine())
    value["prompt"] = f"of rank {rg.rank()}"
    for call in (rg.all_reduce, rg.broadcast_, lambda value: rg.all_gather(value, dim=0)):
        with pytest.raises(TypeError, match=r"at value\['prompt'\]"):
            call(value)


def lazy_stack_and_tensorclass():
    from tensordict import TensorDict, lazy_stack, tensorclass

    @tensorclass
    class Sample:
        x: torch.Tensor
        label: str

    result = rg.all_reduce(Sample(mine(), "kept", batch_size=[2]))
    assert_same((result.x, result.to_tensordict()["x"], result.label), (total(), total(), "kept"))
    stack = lazy_stack([TensorDict(a=row, batch_size=[]) for row in mine()])
    assert_same(rg.all_gather(stack, dim=0)["a"], joined(0))
    assert_same(rg.all_reduce_(stack)["a"], total())
    with pytest.raises(TypeError, match="a LazyStackedTensorDict does not store its tensors as its own items"):
        rg.redistribute({"a": mine()}, [0], None, out=stack)
    with pytest.raises(TypeError, match="a Sample does not store"):
        rg.redistribute(result, rg.Layout(None, rg.Partial()), rg.Layout(None, rg.Replicate()))


CASES = [model_output, batch_encoding, tensor_dict, lazy_stack_and_tensorclass]


@pytest.mark.parametrize("case", CASES)
def test_on_threads(case):
    import tensordict  # noqa: F401  (before the threads, which would race to import them)
    from transformers import BatchEncoding, modeling_outputs  # noqa: F401

    in_process.run(2, lambda _: case())


@pytest.mark.soak
@pytest.mark.ranks(4, launchers=NATURAL)
def test_on_ranks():
    for case in CASES:
        case()
