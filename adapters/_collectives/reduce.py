"""all_reduce, reduce and reduce_scatter of tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import torch

from .._communicator.operation import CallContext, Operation
from .._communicator.ranks import ResolvedGroup
from .._transport.buffers import Parts, allocate, length
from .._transport.shm_steps import Kind, Route, kernel_for
from . import tensors
from .arithmetic import result_dtype
from .channel import Channel
from .handshake import Handshake, empty_handshake, exchange_payloads, try_steps
from .message import Message, Payload
from .outputs import Outputs, misfit
from .plan import Plan, plan_for
from .reduce_algorithms import reduce_in_chunks, reduce_payloads, reduce_scatter_in_chunks

_THE_OUTPUTS = object()


class Reduce(Operation):
    """`outputs[i] = op(every member's inputs[i])`, on the member at position `root`, or on all if that is None.

    `outputs` may be `inputs`. If it is None, the call allocates them. The members must agree on dtypes and counts, or
    on whatever else a given `plan` describes. With `checks=False`, a large call skips the handshake.
    """

    returned: Any = _THE_OUTPUTS  # the call's result
    metadata: bytes | None = None  # a subclass's, for every member. Even an empty one needs the general handshake
    all_metadata: Sequence[bytes] = ()  # what the members have sent of it
    _outputs: Outputs | None = None

    def __init__(
        self,
        inputs: Parts,
        outputs: Parts | None,
        op: str,
        root: int | None = None,
        deterministic: bool = False,
        checks: bool = True,
        plan: Plan | None = None,
    ) -> None:
        plan = plan or plan_for(tuple(map(tensors.spec, inputs)), op, deterministic, compares_shapes=False)
        self.op = op
        self.root = root
        self.deterministic = deterministic
        self.fields = plan.fields
        self.leaves = plan.leaves
        self.may_launch = plan.has_device_tensors
        self._sources = inputs
        self._plan = plan
        self._checks = checks
        if outputs is None:
            return
        self._outputs = Outputs(outputs)
        if outputs is not inputs:
            _check_outputs(inputs, outputs, op)
            return
        for dtype, result, _, _, _ in plan.buckets:
            if result is not dtype:
                raise TypeError(f"the {op} of {dtype} is {result}, which cannot be put in place; use all_reduce")

    def communicate(self, context: CallContext) -> None:
        channel = Channel(context)
        plan = self._plan
        self._receives = self.root is None or self.root == channel.position
        outputs = self._outputs if self._receives else None
        if outputs is None:
            sources: Parts = [*map(tensors.dense, self._sources)]
            results = self._results = self._allocate(sources)
        else:
            sources = results = self._results = outputs.load()
            if outputs.given is not self._sources:
                pairs = zip(self._sources, results, strict=True)
                sources = [tensors.dense(outputs.unaliased(source, own)) for source, own in pairs]

        if channel.shared and not plan.has_device_tensors:
            shares = [sources if member == channel.position else () for member in range(channel.size)]
            self._run_on_host(channel, Kind.ALL_REDUCE, shares, results if self._receives else ())
            return
        if plan.host_bytes <= channel.max_eager_call:
            # Every member receives every input with the handshake, and reduces them itself.
            in_order = sources if len(plan.buckets) == 1 else [sources[index] for index in plan.order]
            if self.metadata is None:
                payloads = exchange_payloads(channel, in_order, int(plan.host_bytes))
            else:
                payloads = self._exchange(channel, [Message(b"", Payload([*in_order], []))] * channel.size)
            if self._receives:
                reduce_payloads(channel, payloads, plan.buckets, results, self.op)
            return

        if self._checks:
            self._handshake(channel)
        with (outputs or Outputs(results)).writable():
            reduce_in_chunks(channel, plan.buckets, sources, results, self.op, deterministic=self.deterministic)

    def result(self) -> Any:
        if not self._receives:
            return None
        if self._outputs and self._outputs.copied:
            self._outputs.write_back()
        return self._results if self.returned is _THE_OUTPUTS else self.returned

    def arguments(self) -> Iterable[torch.Tensor]:
        if self._outputs is None or self._outputs.given is self._sources:
            return self._sources
        return [*self._sources, *self._outputs.given]

    def received(self, result: Any) -> Iterable[object]:
        return () if self._outputs else self._results

    def _allocate(self, like: Parts) -> Parts:
        return [allocate(each.shape, result_dtype(each.dtype, self.op), each.device) for each in like]

    def _run_on_host(self, channel: Channel, kind: Kind, shares: Sequence[Parts], results: Parts) -> None:
        """Through shared memory, with a step for each bucket. All tensors are dense."""
        steps = []
        for dtype, _, _, indices, _ in self._plan.buckets:
            routes = [Route(share and [share[index] for index in indices]) for share in shares]
            routes[channel.position].receive = results and [results[index] for index in indices]
            steps.append(channel.step(kind, routes, kernel=kernel_for(dtype, self.op)))
        if self.metadata or not try_steps(channel, steps):
            self.is_repeatable = False  # the peers could take a plan's first round for one that has the data
            self._handshake(channel)
            if steps:
                channel.run(steps)

    def _handshake(self, channel: Channel) -> None:
        """For a call whose tensors follow in further rounds."""
        if self.metadata is None:
            empty_handshake(channel)
        else:
            self.all_metadata = Handshake(channel, metadata=self.metadata).metadata

    def _exchange(self, channel: Channel, messages: Sequence[Message]) -> Sequence[memoryview]:
        """The handshake that carries the tensors. They need no header, since the fingerprint covers their sizes."""
        handshake = Handshake(channel, messages, self.metadata or b"")
        self.all_metadata = handshake.metadata
        return handshake.payloads(length(messages[channel.position].payload.host))


class ReduceScatter(Reduce):
    """`outputs[i] = op(every member's shares[position][i])`, on the member at each position."""

    def __init__(
        self,
        shares: Sequence[Parts],
        outputs: Parts | None,
        op: str,
        group: ResolvedGroup,
        *,
        deterministic: bool = False,
        plan: Plan | None = None,
    ) -> None:
        assert group.position is not None
        plan = plan or _plan_for_shares(shares, op, deterministic)
        super().__init__([*shares[group.position]], outputs, op, deterministic=deterministic, plan=plan)
        self._shares = shares

    def communicate(self, context: CallContext) -> None:
        channel = Channel(context)
        shares = self._shares
        self._receives = True
        if self._outputs is None:
            results = self._results = self._allocate(self._sources)
        else:
            results = self._results = self._outputs.load()
            unaliased = self._outputs.unaliased
            shares = [
                [*map(unaliased, share, results)] if member == channel.position else [*map(unaliased, share)]
                for member, share in enumerate(shares)
            ]

        # The limit bounds the copies of strided shares.
        if channel.shared and self._plan.host_bytes <= channel.limits.chunk:
            self._run_on_host(channel, Kind.REDUCE_SCATTER, [[*map(tensors.dense, share)] for share in shares], results)
            return
        if not (self.may_launch or channel.shared) and max(map(length, shares)) <= channel.eager_bytes:
            in_order = ([tensors.resolved(share[index]) for index in self._plan.order] for share in shares)
            payloads = self._exchange(channel, [Message(b"", Payload(parts, [])) for parts in in_order])
            own = [
                each._replace(nbytes=length([self._sources[i] for i in each.indices])) for each in self._plan.buckets
            ]
            reduce_payloads(channel, payloads, own, results, self.op)
            return

        self._handshake(channel)
        with (self._outputs or Outputs(results)).writable():
            for bucket in self._plan.buckets:
                sources = [[tensors.resolved(share[index]) for index in bucket.indices] for share in shares]
                outputs = [results[index] for index in bucket.indices]
                reduce_scatter_in_chunks(channel, bucket, sources, outputs, self.op, deterministic=self.deterministic)

    def arguments(self) -> Iterable[torch.Tensor]:
        return [*(part for share in self._shares for part in share), *(self._outputs.given if self._outputs else ())]


def _plan_for_shares(shares: Sequence[Parts], op: str, deterministic: bool) -> Plan:
    """The plan for the whole tensors, which also has the members agree on how those are cut."""
    counts = [[part.numel() for part in parts] for parts in zip(*shares, strict=True)]
    for parts in zip(*shares, strict=True):
        if any((part.dtype, part.device) != (parts[0].dtype, parts[0].device) for part in parts):
            raise TypeError(f"the inputs need one dtype and device, got {', '.join(map(tensors.describe, parts))}")
    specs = [(*tensors.spec(part)[:2], torch.Size([sum(each)])) for part, each in zip(shares[0], counts, strict=True)]
    plan = plan_for(tuple(specs), op, deterministic, compares_shapes=False)
    return msgspec.structs.replace(plan, fields=(*plan.fields, ("sizes", ", ".join(map(str, counts)))))


def _check_outputs(inputs: Parts, outputs: Parts, op: str) -> None:
    for source, output in zip(inputs, outputs, strict=True):
        dtype = result_dtype(source.dtype, op)
        if (output.dtype, output.numel(), output.device) != (dtype, source.numel(), source.device):
            kind, _, shape = tensors.spec(source)
            raise misfit(output, tensors.describe_spec((kind, tensors.DTYPE_NAMES[dtype], shape)))
