"""From a call of torch.distributed's to the operation that carries it out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..._api.dispatch import CallBuilder
from ..._collectives import transforms
from ..._collectives.barrier import Barrier
from ..._collectives.move import AllGather, AllToAll, Broadcast
from ..._collectives.outputs import misfit
from ..._collectives.reduce import Reduce, ReduceScatter
from ..._collectives.tensors import checked, describe
from ..._communicator.operation import CallContext, Operation
from ..._errors import OutputError
from ..._values.move import GatherValues
from ...torch.arguments import BitwiseOp
from .request import Request, Tensors


def op_of(request: Request) -> Any:
    if not request.op or request.op == "PREMUL_SUM" or _is_integer_mean(request):
        return "sum"
    if request.op == "SUM":  # torch's sum of bools is a bool
        return "max" if all(each.dtype is torch.bool for each in request.outputs) else "sum"
    return BitwiseOp.__members__.get(request.op, request.op)


def _is_integer_mean(request: Request) -> bool:
    return request.op == "AVG" and not any(each.is_floating_point() or each.is_complex() for each in request.outputs)


def operation_for(request: Request, call: CallBuilder) -> Operation:
    """It only takes views. A tensor's elements are read when the call's turn comes."""
    name = request.kind.name
    if name == "barrier":
        return Barrier()
    if name == "all_reduce_" and len(request.outputs) == 1 and request.outputs[0].is_sparse:
        return _SparseSum(request.outputs[0], request.op)
    outputs = data_of(request.outputs)
    inputs = outputs if request.inputs is request.outputs else data_of(request.inputs)
    if name == "broadcast_":
        return Broadcast(outputs, call.root, checks=call.checks)
    if not request.op:
        return _move(request, call, outputs, inputs)
    if request.factor is not None:  # each member multiplies its own input
        scaled = [torch.empty_like(each, memory_format=torch.contiguous_format) for each in inputs]

        def multiply() -> None:
            for source, product in zip(inputs, scaled, strict=True):
                torch.mul(source, request.factor, out=product.data)

        return _WithSteps(_reduction(request, call, outputs, scaled), before=multiply)
    operation = _reduction(request, call, outputs, inputs)
    if _is_integer_mean(request):  # NCCL's, which truncates
        size = len(call.group.ranks)
        return _WithSteps(operation, after=lambda results: [each.div_(size, rounding_mode="trunc") for each in results])
    operation.returned = None
    return operation


def _reduction(request: Request, call: CallBuilder, outputs: Tensors, inputs: Tensors) -> Reduce:
    if request.kind.name != "reduce_scatter":
        root = call.root if request.kind.name == "reduce" else None
        return Reduce(inputs, outputs, call.op, root, checks=call.checks)
    size = len(call.group.ranks)
    shares = _one_each(inputs, size) if request.kind.is_by_member else _shares(inputs, size)
    return ReduceScatter(shares, outputs, call.op, call.group)


def _move(request: Request, call: CallBuilder, outputs: Tensors, inputs: Tensors) -> Operation:
    name, is_by_member, size = request.kind.name, request.kind.is_by_member, len(call.group.ranks)
    if name == "all_gather" and is_by_member:
        return AllGather(inputs, _one_each(outputs, size, len(inputs)))
    if name == "all_gather":
        for output, part in zip(outputs, inputs, strict=True):
            if (output.dtype, output.numel()) != (part.dtype, size * part.numel()):
                raise misfit(output, f"{size} x {describe(part)}")
        return AllGather(inputs, _shares(outputs, size))
    if name == "all_to_all" and is_by_member:
        return AllToAll(_one_each(inputs, size), _one_each(outputs, size))
    if name == "all_to_all":
        sent, received = request.arguments["input_split_sizes"], request.arguments["output_split_sizes"]
        return AllToAll(_split(inputs[0], sent, size), _split(outputs[0], received, size))

    # In a gather or a scatter, every member exchanges one tensor with the root.
    own, roots = (inputs, outputs) if name == "gather" else (outputs, inputs)
    with_root: Sequence[Tensors] = [own if member == call.root else () for member in range(size)]
    as_root: Sequence[Tensors] = [()] * size
    if call.group.position == call.root:
        as_root = _one_each(roots, size) if is_by_member else _shares(roots, size)
    return AllToAll(with_root, as_root) if name == "gather" else AllToAll(as_root, with_root)


def data_of(tensors: Tensors) -> Tensors:
    """Their memory, outside autograd. As with Gloo and NCCL, writing to it does not count as changing them."""
    with transforms.suspended():
        return [checked(each).data for each in tensors]


def _one_each(tensors: Tensors, members: int, count: int = 1) -> Sequence[Tensors]:
    if len(tensors) != members * count:
        raise OutputError(f"the list must hold {members} tensors, one for each member, got {len(tensors) / count:g}")
    return [tensors[start : start + count] for start in range(0, len(tensors), count)]


def _shares(wholes: Tensors, members: int) -> Sequence[Tensors]:
    """Each member's part of each, as a view. torch lets the shape be anything if a tensor is contiguous."""
    for whole in wholes:
        if not whole.is_contiguous() and len(whole) % members:
            raise ValueError(f"a {describe(whole)} that is not contiguous cannot be cut into {members} equal parts")
    with transforms.suspended():
        flat = [whole.view(-1) if whole.is_contiguous() else whole for whole in wholes]
        return [*zip(*(each.tensor_split(members) for each in flat), strict=True)]


def _split(tensor: torch.Tensor, sizes: list[int], members: int) -> Sequence[Tensors]:
    with transforms.suspended():
        return _one_each(tensor.split_with_sizes(sizes or [len(tensor) // members] * members), members)


class _WithSteps(Operation):
    """Another operation, with local steps that run in its turn. `after` gets its result, unless that is None."""

    is_repeatable = False

    def __init__(
        self,
        operation: Operation,
        before: Callable[[], object] = lambda: None,
        after: Callable[[Any], object] = lambda result: None,
    ) -> None:
        self._operation, self._before, self._after = operation, before, after
        self.fields, self.leaves = operation.fields, operation.leaves
        self.may_launch = operation.may_launch

    def communicate(self, context: CallContext) -> None:
        with torch.inference_mode():  # in which any tensor may be written to
            self._before()
        self._operation.communicate(context)

    def result(self) -> None:
        if (result := self._operation.result()) is not None:
            with torch.inference_mode():
                self._after(result)

    def arguments(self) -> Iterable[torch.Tensor]:
        return self._operation.arguments()


class _SparseSum(Operation):
    """Every member gathers all indices and values, and adds them up."""

    def __init__(self, tensor: torch.Tensor, op: str | None) -> None:
        if op != "SUM":
            raise ValueError(f"sparse tensors can only be summed, got {op}")
        dtype, dimensions = str(tensor.dtype).removeprefix("torch."), tensor.sparse_dim()
        self.fields = (("value", f"sparse {dtype}{list(tensor.shape)} with {dimensions} sparse dimensions"),)
        self._output = tensor

    def communicate(self, context: CallContext) -> None:
        own = self._output.detach().coalesce()
        self._gather = GatherValues([own.indices(), own.values()], None, None, allow_pickle=False)
        self._gather.communicate(context)

    def result(self) -> None:
        indices, values = zip(*self._gather.result(), strict=True)
        shape = self._output.shape
        with torch.inference_mode() if self._output.is_inference() else torch.no_grad():
            summed = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), shape, check_invariants=True)
            self._output.copy_(summed.coalesce())
