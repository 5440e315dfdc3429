"""The operations that a program can submit, and how each one runs once every rank has submitted it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import cloudpickle
import msgspec
import torch

from ..._collectives.tensors import checked
from ..._communicator.identity import ResolvedGroup
from ..._communicator.operation import Operation
from ..._values.in_place import all_reduce_in_place, broadcast_in_place
from ..._values.move import AllToAllValues, BroadcastValue, GatherValues
from ..._values.reduce import ReduceScatterValue
from .reduction import Reduction

Tensors = Sequence[torch.Tensor]

_ANY_LENGTH = -1


class TensorSpec(msgspec.Struct, array_like=True, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    is_cpu: bool

    def __str__(self) -> str:
        lengths = ", ".join("any" if length == _ANY_LENGTH else str(length) for length in self.shape)
        return f"{'' if self.is_cpu else 'GPU '}{self.dtype.removeprefix('torch.')}[{lengths}]"


class Description(msgspec.Struct, array_like=True, frozen=True):
    """What the ranks must agree on."""

    kind: str
    tensors: tuple[TensorSpec, ...] = ()
    reduction: Reduction | None = None
    root: int | None = None  # a world rank

    def __str__(self) -> str:
        root = [] if self.root is None else [f"root_rank={self.root}"]
        return f"{self.kind}({', '.join(map(str, [*self.tensors, *filter(None, [self.reduction]), *root]))})"


class Runner(NamedTuple):
    """Runs one of our operations on the process set. An error in `build` is reported to the other ranks."""

    group: ResolvedGroup
    allow_pickle: bool
    run: Callable[[Callable[[], Operation]], Any]

    def __call__(self, build: Callable[[], Operation]) -> Any:
        return self.run(build)


class Request:
    """The constructor runs on the caller's thread, and raises for bad arguments."""

    kind: ClassVar[str]
    description: Description
    tensors: Tensors = ()
    turn = 0  # see `Entry` for these two
    is_late = False
    batch: Hashable = None  # requests of one kind with the same `batch` are fused, unless it is None

    @classmethod
    def run_batch(cls, batch: Sequence[Any], run: Runner) -> Sequence[Any]:
        return [request.run(run) for request in batch]

    def run(self, run: Runner) -> Any:
        return None


class Barrier(Request):
    """It ends as soon as every rank has submitted it."""

    kind = "barrier"
    description = Description(kind)


class Join(Request):
    kind = "join"
    description = Description(kind)

    def __init__(self, turn: int) -> None:
        self.turn = turn


class Allreduce(Request):
    kind = "allreduce"

    def __init__(self, tensors: Tensors, reduction: Reduction, *, in_place: bool) -> None:
        self.tensors = self._results = _checked(tensors)
        self.description = Description(self.kind, _specs(self.tensors), reduction)
        self._reduction, self.batch = reduction, reduction.op
        dtypes = [reduction.result_dtype(tensor.dtype) for tensor in self.tensors]
        if not in_place:
            self.tensors = self._results = [each.to(d, copy=True) for each, d in zip(self.tensors, dtypes, strict=True)]
        elif dtypes == [tensor.dtype for tensor in self.tensors]:
            self._results = list(tensors)
        else:
            raise TypeError(f"with {reduction}, the result of bools is not a bool, so it cannot be put in place")

    @classmethod
    def of_zeros(cls, description: Description, accelerator: Callable[[], torch.device]) -> Allreduce:
        """What a rank that has joined contributes."""
        assert description.reduction is not None
        zeros = [
            torch.zeros(
                spec.shape,
                dtype=description.reduction.result_dtype(getattr(torch, spec.dtype.removeprefix("torch."))),
                device="cpu" if spec.is_cpu else accelerator(),
            )
            for spec in description.tensors
        ]
        return cls(zeros, description.reduction, in_place=True)

    @classmethod
    def run_batch(cls, batch: Sequence[Allreduce], run: Runner) -> Sequence[Tensors]:
        by_op: dict[str, list[tuple[torch.Tensor, Reduction]]] = {}
        for request in batch:
            for tensor in request.tensors:
                by_op.setdefault(request._reduction.our_op(tensor.dtype), []).append((tensor, request._reduction))
        for op, pairs in by_op.items():
            cls._reduce(pairs, op, run)
        return [request._results for request in batch]

    @staticmethod
    def _reduce(pairs: Sequence[tuple[torch.Tensor, Reduction]], op: str, run: Runner) -> None:
        def build() -> Operation:
            for tensor, reduction in pairs:
                reduction.prepare(tensor)
            return all_reduce_in_place(
                pairs[0][0] if len(pairs) == 1 else [tensor for tensor, _ in pairs],
                op,
                deterministic=False,
                checks=True,
            )

        run(build)
        for tensor, reduction in pairs:
            reduction.finish(tensor, len(run.group.ranks))


class BroadcastTensor(Request):
    kind = "broadcast"

    def __init__(self, tensor: torch.Tensor, root: int, *, in_place: bool) -> None:
        (detached,) = _checked([tensor])
        self.tensors = [detached if in_place else detached.clone()]
        self._result = tensor if in_place else self.tensors[0]
        self.description = Description(self.kind, _specs(self.tensors), root=root)
        self.batch = root

    @classmethod
    def run_batch(cls, batch: Sequence[BroadcastTensor], run: Runner) -> Sequence[Tensors]:
        root = run.group.ranks.index(batch[0].description.root)
        run(lambda: broadcast_in_place([request.tensors[0] for request in batch], root, checks=True))
        return [[request._result] for request in batch]


class Allgather(Request):
    kind = "allgather"

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = [tensor if tensor.ndim else tensor[None] for tensor in _checked(tensors)]
        self.description = Description(self.kind, _specs(self.tensors, any_length=True))

    def run(self, run: Runner) -> Any:
        return run(lambda: GatherValues(self.tensors, None, 0, allow_pickle=False))


class SparseAllreduce(Allgather):
    """Every rank gathers all entries. Those with the same indices add up when the result is coalesced."""

    kind = Allreduce.kind

    def __init__(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        if not (isinstance(tensor, torch.Tensor) and tensor.is_sparse):
            raise ValueError("it takes a sparse COO tensor; use allreduce_async for a dense one")
        if reduction.our_op(tensor.dtype) not in ("sum", "mean"):
            raise ValueError(f"sparse tensors can be summed or averaged, got {reduction}")
        summed = tensor.detach().coalesce()
        self.tensors = [summed.indices().T, summed.values()]
        self._shape, self._is_average = tensor.shape, reduction.our_op(torch.float32) == "mean"
        self.description = Description("sparse_allreduce", _specs([tensor]), reduction)

    def run(self, run: Runner) -> Any:
        indices, values = super().run(run)
        values = values / len(run.group.ranks) if self._is_average else values
        return [torch.sparse_coo_tensor(indices.T, values, self._shape, check_invariants=False)]


class Alltoall(Request):
    kind = "alltoall"

    def __init__(self, tensor: torch.Tensor, splits: Any, members: int) -> None:
        self.tensors = _with_rows([tensor])
        self.description = Description(self.kind, _specs(self.tensors, any_length=True))
        self._splits_device = splits.device if isinstance(splits, torch.Tensor) else torch.device("cpu")
        rows = len(tensor)
        sizes = [] if splits is None else torch.as_tensor(splits, device="cpu").tolist()
        if sizes == []:
            if rows % members:
                raise ValueError(f"{rows} rows cannot be shared equally between {members} ranks; pass splits")
            sizes = [rows // members] * members
        is_list = isinstance(sizes, list) and all(type(size) is int and size >= 0 for size in sizes)
        if not is_list or len(sizes) != members or sum(sizes) > rows:
            raise ValueError(f"splits must be {members} counts that add up to at most {rows} rows, got {sizes}")
        self._parts = torch.split(self.tensors[0][: sum(sizes)], sizes)

    def run(self, run: Runner) -> Any:
        parts = run(lambda: AllToAllValues(self._parts, len(self._parts), allow_pickle=False))
        return [torch.cat(parts), torch.tensor([*map(len, parts)], dtype=torch.int32, device=self._splits_device)]


class Reducescatter(Request):
    kind = "reducescatter"

    def __init__(self, tensors: Tensors, reduction: Reduction) -> None:
        self.tensors, self._reduction = _with_rows(tensors), reduction
        self.description = Description(self.kind, _specs(self.tensors), reduction)
        for tensor in self.tensors:
            reduction.result_dtype(tensor.dtype)

    def run(self, run: Runner) -> Any:
        return [self._reduce(tensor, run) for tensor in self.tensors]

    def _reduce(self, tensor: torch.Tensor, run: Runner) -> torch.Tensor:
        reduction, members = self._reduction, len(run.group.ranks)

        def build() -> Operation:
            scaled = tensor if reduction.prescale == 1 else tensor.clone()
            reduction.prepare(scaled)
            share, spare = divmod(len(tensor), members)
            sizes = [share + (position < spare) for position in range(members)]
            return ReduceScatterValue(scaled, reduction.our_op(tensor.dtype), 0, sizes, run.group, deterministic=False)

        part: torch.Tensor = run(build)
        reduction.finish(part, members)
        return part


class _Pickled:
    """Unpickles as the value itself. As in Horovod, that is a copy by cloudpickle, which autograd does not follow."""

    def __init__(self, value: Any) -> None:
        self._data = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self._data,)


class BroadcastObject(Request):
    """Without `pickles`, it is sent as rankgroup sends any value, so that GPU tensors arrive on each rank's own GPU."""

    kind = "broadcast_object"

    def __init__(self, value: Any, root: int, *, pickles: bool) -> None:
        self._value, self._pickles, self.description = value, pickles, Description(self.kind, root=root)

    def run(self, run: Runner) -> Any:
        root = run.group.ranks.index(self.description.root)
        is_root = run.group.position == root

        def build() -> Operation:
            sent = _Pickled(self._value) if is_root and self._pickles and run.allow_pickle else self._value
            return BroadcastValue(sent, root, run.group, allow_pickle=run.allow_pickle)

        with torch.no_grad():
            received = run(build)
        return self._value if is_root else received


class AllgatherObject(Request):
    kind = "allgather_object"
    description = Description(kind)

    def __init__(self, value: Any) -> None:
        self._value = value

    def run(self, run: Runner) -> Any:
        def build() -> Operation:
            sent = _Pickled(self._value) if run.allow_pickle else self._value
            return GatherValues(sent, None, None, allow_pickle=run.allow_pickle)

        with torch.no_grad():
            return [copy.copy(each) if isinstance(each, _Pickled) else each for each in run(build)]


def _checked(tensors: Tensors) -> list[torch.Tensor]:
    if not len(tensors):
        raise ValueError("it needs at least one tensor")
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"it takes tensors, got {type(tensor).__name__}")
        if tensor.is_sparse:
            raise ValueError("it takes dense tensors; sparse ones can be reduced with sparse_allreduce_async")
    return [checked(tensor).detach() for tensor in tensors]


def _with_rows(tensors: Tensors) -> list[torch.Tensor]:
    detached = _checked(tensors)
    if not all(tensor.ndim for tensor in detached):
        raise ValueError("it cuts along the first dimension, which a 0-d tensor lacks")
    return detached


def _specs(tensors: Tensors, *, any_length: bool = False) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(str(each.dtype), (_ANY_LENGTH, *each.shape[1:]) if any_length else tuple(each.shape), each.is_cpu)
        for each in tensors
    )
