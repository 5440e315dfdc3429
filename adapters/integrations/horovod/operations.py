"""The table of Horovod's operations, with one class for each.

`prepare` runs when the program submits the operation. Once every rank has, the coordinator runs its `collectives`, and
hands their outputs to `finish`. `gradient` runs in backward.
"""

import copy
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch

from ..._collectives.arguments import read_root
from ..._collectives.reduce import Reduce, ReduceScatter
from ..._collectives.tensors import DTYPES, checked
from ..._communicator.ranks import read_rank
from ..._communicator.streams import current_device
from ..._errors import name_the_call
from ..._values.in_place import broadcast_in_place
from ..._values.move import AllToAllValues, BroadcastValue, GatherValues
from ..._waiting import Deadline
from . import session
from .coordinator import Coordinator
from .errors import HorovodInternalError
from .negotiation import JOIN, Collectives, Description, Request, Tensors, key_of, specs_of
from .reduction import Average, Reduction, Sum
from .session import ProcessSet


class HorovodOperation(Request):
    """A request as the program sees it. After `submit`, call `start`, `wait` or `wait_with_gradient`."""

    def __init__(self, coordinator: Coordinator, name: str | None, process_set: ProcessSet) -> None:
        self.coordinator, self.name, self.process_set = coordinator, name, process_set
        self.group, self.ranks = coordinator.group, coordinator.group.ranks
        if name:
            self.key = key_of(self.kind, name)

    @classmethod
    def submit(
        cls, name: str | None, process_set: ProcessSet, *arguments: Any, is_late: bool = False, **options: Any
    ) -> "HorovodOperation":
        """`arguments` and `options` are those of the class's `prepare`."""
        running = session.require()
        try:
            operation = cls(running.coordinator_of(process_set), name, process_set)
            operation.description = operation.prepare(*arguments, **options)
            operation.is_late = is_late
            operation.coordinator.submit(operation)
        except Exception as error:
            name_the_call(error, f"hvd.{cls.kind}")
            raise
        return operation

    def prepare(self, *arguments: Any, **options: Any) -> Description:
        """Raise for bad arguments, keep the good ones, and return what the ranks must agree on."""
        return Description(self.kind)

    def gradient(self, gradients: Tensors) -> Tensors:
        """The gradients of the inputs, from those of the results."""
        raise NotImplementedError

    def start(self) -> None:
        self.coordinator.start(self)

    def wait(self) -> Any:
        return self.coordinator.wait(self)

    def wait_unless_deadlocked(self, deadline: Deadline) -> bool:
        return self.coordinator.wait_unless_deadlocked(self, deadline)

    def wait_with_gradient(self, inputs: Tensors) -> Tensors:
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        node: Any = _Node
        results: Tensors = node.apply(self, *inputs) if is_recorded else self.coordinator.wait(self)
        return results

    def _in_backward(self, operation: type["HorovodOperation"], tensors: Tensors, *arguments: Any) -> Tensors:
        name = self.name and f"{self.name}.grad"
        return operation.submit(name, self.process_set, tensors, *arguments).wait_with_gradient(tensors)

    def _read_root(self, root_rank: Any) -> int:
        """Its position in the process set."""
        return read_root(read_rank(root_rank, "root_rank"), "root_rank", self.ranks)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: HorovodOperation, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = tuple(result.detach() for result in operation.wait())  # a view could not be modified in place
        operation.release_tensors()  # or they would live as long as the graph
        ctx.operation = operation
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.operation.gradient(gradients)


class Allreduce(HorovodOperation):
    kind = "allreduce"

    def prepare(self, tensors: Tensors, reduction: Reduction, in_place: bool = False) -> Description:
        given = _checked(tensors)
        if not in_place:
            self.tensors = self.result = [each.to(reduction.result_dtype(each.dtype), copy=True) for each in given]
        elif all(reduction.result_dtype(each.dtype) is each.dtype for each in given):
            self.tensors, self.result = given, list(tensors)
        else:
            raise TypeError(f"with {reduction}, the result of bools is not a bool, so it cannot be put in place")
        self.reduction = reduction
        self.fuses_by = reduction.op
        return Description(self.kind, specs_of(given), reduction)

    def collectives(self, batch: Sequence["Allreduce"]) -> Collectives:
        by_op: dict[str, list[torch.Tensor]] = {}
        for each in batch:
            for tensor in each.tensors:
                each.reduction.prepare(tensor)
                by_op.setdefault(each.reduction.our_op(tensor.dtype), []).append(tensor)
        return [Reduce(tensors, tensors, op) for op, tensors in by_op.items()]

    def finish(self, outputs: list[Any]) -> None:
        for tensor in self.tensors:
            self.reduction.finish(tensor, len(self.ranks))

    def gradient(self, gradients: Tensors) -> Tensors:
        return self._in_backward(Allreduce, gradients, self.reduction)


class SparseAllreduce(HorovodOperation):
    """Every rank gathers all entries. Those with the same indices add up when the result is coalesced."""

    kind = "allreduce"

    def prepare(self, tensor: torch.Tensor, reduction: Reduction) -> Description:
        if not (isinstance(tensor, torch.Tensor) and tensor.is_sparse):
            raise ValueError("it takes a sparse COO tensor; use allreduce_async for a dense one")
        if reduction.op not in (Sum, Average):
            raise ValueError(f"sparse tensors can be summed or averaged, got {reduction}")
        summed = tensor.detach().coalesce()
        self.tensors = [summed.indices().T, summed.values()]
        self._shape = tensor.shape
        self._is_average = reduction.op == Average
        return Description("sparse_allreduce", specs_of([tensor]), reduction)

    def collectives(self, batch: object) -> Collectives:
        return [GatherValues(self.tensors, None, 0, allow_pickle=False)]

    def finish(self, outputs: list[Any]) -> None:
        indices, values = outputs[0]
        values = values / len(self.ranks) if self._is_average else values
        self.result = [torch.sparse_coo_tensor(indices.T, values, self._shape, check_invariants=False)]


class Allgather(HorovodOperation):
    kind = "allgather"

    def prepare(self, tensors: Tensors) -> Description:
        self.tensors = [tensor if tensor.ndim else tensor[None] for tensor in _checked(tensors)]
        self._shapes = [tensor.shape for tensor in tensors]
        return Description(self.kind, specs_of(self.tensors, any_length=True))

    def collectives(self, batch: object) -> Collectives:
        return [GatherValues(self.tensors, None, 0, allow_pickle=False)]

    def finish(self, outputs: list[Any]) -> None:
        self.result = outputs[0]

    def gradient(self, gradients: Tensors) -> Tensors:
        """As in Horovod, the ranks' gradients are averaged, not summed."""
        lengths = [shape[0] if shape else 1 for shape in self._shapes]
        (everyones,) = self._in_backward(Allgather, [torch.tensor([lengths])])
        starts = everyones[: self.group.position].sum(0).tolist()
        averages = self._in_backward(Allreduce, gradients, Reduction(Average))
        parts = zip(averages, starts, lengths, self._shapes, strict=True)
        return [average.narrow(0, start, length).reshape(shape) for average, start, length, shape in parts]


class Broadcast(HorovodOperation):
    kind = "broadcast"

    def prepare(self, tensor: torch.Tensor, root_rank: int, in_place: bool = False) -> Description:
        self._root = self.fuses_by = self._read_root(root_rank)
        (given,) = _checked([tensor])
        self.tensors = [given if in_place else given.clone()]
        self.result = [tensor] if in_place else self.tensors
        return Description(self.kind, specs_of(self.tensors), root=self.ranks[self._root])

    def collectives(self, batch: Sequence["Broadcast"]) -> Collectives:
        # As a value, so that tied weights are sent once.
        return [broadcast_in_place([each.tensors[0] for each in batch], self._root, checks=True)]

    def gradient(self, gradients: Tensors) -> Tensors:
        """As in Horovod, the root gets the average, not the sum."""
        (average,) = self._in_backward(Allreduce, gradients, Reduction(Average))
        return [average if self.group.position == self._root else average * 0]


class Alltoall(HorovodOperation):
    """Its results are the rows, and how many came from each rank."""

    kind = "alltoall"

    def prepare(self, tensors: Tensors, splits: Any) -> Description:
        self.tensors = _checked(tensors, needs_rows=True)
        rows, members = len(self.tensors[0]), len(self.ranks)
        sizes = [] if splits is None else torch.as_tensor(splits, device="cpu").tolist()
        if sizes == []:
            if rows % members:
                raise ValueError(f"{rows} rows cannot be shared equally between {members} ranks; pass splits")
            sizes = [rows // members] * members
        is_list = isinstance(sizes, list) and all(type(size) is int and size >= 0 for size in sizes)
        if not is_list or len(sizes) != members or sum(sizes) > rows:
            raise ValueError(f"splits must be {members} counts that add up to at most {rows} rows, got {sizes}")
        self._sizes = [*sizes, rows - sum(sizes)]  # the last part is not sent
        self._splits_device = splits.device if isinstance(splits, torch.Tensor) else "cpu"
        return Description(self.kind, specs_of(self.tensors, any_length=True))

    def collectives(self, batch: object) -> Collectives:
        return [AllToAllValues(torch.split(self.tensors[0], self._sizes)[:-1], len(self.ranks), allow_pickle=False)]

    def finish(self, outputs: list[Any]) -> None:
        self._received = [len(part) for part in outputs[0]]
        counts = torch.tensor(self._received, dtype=torch.int32, device=self._splits_device)
        self.result = [torch.cat(outputs[0]), counts]

    def gradient(self, gradients: Tensors) -> Tensors:
        returned, _ = self._in_backward(Alltoall, gradients[:1], self._received)
        unsent = returned.new_zeros(self._sizes[-1], *returned.shape[1:])
        return [torch.cat([returned, unsent]) if len(unsent) else returned]


class Reducescatter(HorovodOperation):
    kind = "reducescatter"

    def prepare(self, tensors: Tensors, reduction: Reduction) -> Description:
        self.tensors = _checked(tensors, needs_rows=True)
        self.reduction = reduction
        for tensor in self.tensors:
            reduction.result_dtype(tensor.dtype)  # raises for one that cannot be reduced
        return Description(self.kind, specs_of(self.tensors), reduction)

    def collectives(self, batch: object) -> Collectives:
        collectives = []
        for tensor in self.tensors:
            scaled = tensor if self.reduction.prescale == 1 else tensor.clone()
            self.reduction.prepare(scaled)
            shares = [[rows] for rows in scaled.tensor_split(len(self.ranks))]
            collectives.append(ReduceScatter(shares, None, self.reduction.our_op(tensor.dtype), self.group))
        return collectives

    def finish(self, outputs: list[Any]) -> None:
        self.result = [rows for (rows,) in outputs]
        for rows in self.result:
            self.reduction.finish(rows, len(self.ranks))

    def gradient(self, gradients: Tensors) -> Tensors:
        op, prescale, postscale = self.reduction
        factor = prescale * postscale * (len(self.ranks) if op == Sum else 1)
        return self._in_backward(Allgather, [gradient * factor for gradient in gradients])


class _Pickled:
    """Unpickles as the value itself. As in Horovod, that is a copy by cloudpickle, which autograd does not follow."""

    def __init__(self, value: Any) -> None:
        self._data = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self._data,)


class BroadcastObject(HorovodOperation):
    """Without `pickles`, it is sent as rankgroup sends any value, so that GPU tensors arrive on each rank's own GPU."""

    kind = "broadcast_object"

    def prepare(self, value: Any, root_rank: int, pickles: bool = True) -> Description:
        self._root = self._read_root(root_rank)
        self._is_root = self._root == self.group.position
        self._value, self._pickles = value, pickles
        return Description(self.kind, root=self.ranks[self._root])

    @torch.no_grad()
    def collectives(self, batch: object) -> Collectives:
        allow_pickle = self.coordinator.job.settings.allow_pickle
        sent = _Pickled(self._value) if self._is_root and self._pickles and allow_pickle else self._value
        return [BroadcastValue(sent, self._root, self.group, allow_pickle=allow_pickle)]

    def finish(self, outputs: list[Any]) -> None:
        self.result = self._value if self._is_root else outputs[0]


class AllgatherObject(HorovodOperation):
    kind = "allgather_object"

    def prepare(self, value: Any) -> Description:
        self._value = value
        return Description(self.kind)

    @torch.no_grad()
    def collectives(self, batch: object) -> Collectives:
        allow_pickle = self.coordinator.job.settings.allow_pickle
        sent = _Pickled(self._value) if allow_pickle else self._value
        return [GatherValues(sent, None, None, allow_pickle=allow_pickle)]

    def finish(self, outputs: list[Any]) -> None:
        self.result = [copy.copy(each) if isinstance(each, _Pickled) else each for each in outputs[0]]


class Barrier(HorovodOperation):
    """It ends as soon as every rank has submitted it."""

    kind = "barrier"


class Join(HorovodOperation):
    kind = "join"
    key = JOIN

    def prepare(self) -> Description:
        self.turn = self.coordinator.job.communicators.status.take_number("join")
        return Description(self.kind)

    def stand_in_for(self, description: Description) -> Request:
        reduction, zeros = description.reduction, []
        assert reduction is not None
        for spec in description.tensors:
            device = "cpu" if spec.is_cpu else current_device(self.coordinator.job.topology.local_rank)
            zeros.append(torch.zeros(spec.shape, dtype=reduction.result_dtype(DTYPES[spec.dtype]), device=device))
        allreduce = Allreduce(self.coordinator, None, self.process_set)
        allreduce.prepare(zeros, reduction, in_place=True)
        return allreduce

    def finish(self, outputs: list[Any]) -> None:
        self.result = max(reversed(self.entries), key=lambda rank: self.entries[rank].turn)
        self.coordinator.restart_numbering()  # the ranks have submitted different numbers of operations


def wait_for_all(operations: Sequence[HorovodOperation]) -> None:
    """Raises the first error, but only once no operation writes to the program's tensors any more."""
    errors = []
    for operation in operations:
        try:
            operation.wait()
        except HorovodInternalError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _checked(tensors: Tensors, *, needs_rows: bool = False) -> list[torch.Tensor]:
    if not len(tensors):
        raise ValueError("it needs at least one tensor")
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"it takes tensors, got {type(tensor).__name__}")
        if tensor.is_sparse:
            raise ValueError("it takes dense tensors; sparse ones can be reduced with sparse_allreduce_async")
        if needs_rows and not tensor.ndim:
            raise ValueError("it cuts along the first dimension, which a 0-d tensor lacks")
    return [checked(tensor).detach() for tensor in tensors]
