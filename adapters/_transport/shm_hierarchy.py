"""Collectives of a group that spans hosts: through shared memory within each, and on the backend between them.

Every member has a relay on each host: itself on its own, and elsewhere one of that host's members, chosen so that they
share the work evenly. Data from the member for a whole host crosses once, to its relay. Data from a whole host for the
member is first reduced on its relay.
"""

from bisect import bisect
from collections.abc import Mapping, Sequence

import torch

from .._waiting import Wait
from .buffers import as_bytes
from .interface import EMPTY, Reducer, Slicing, Traits, Transport
from .shm_steps import kernel_for
from .shm_transport import SharedMemoryTransport


class HierarchicalTransport(Transport):
    traits = Traits(shared_memory="within each host")

    def __init__(
        self, backend: Transport, local: SharedMemoryTransport, hosts: Sequence[Sequence[int]], own: int
    ) -> None:
        """`hosts` has each host's members in ascending order. `local` connects those on this host."""
        self._backend, self._local, self._hosts, self._own = backend, local, hosts, own
        self._size = sum(map(len, hosts))
        self._here = here = next(host for host in hosts if own in host)
        self._local_index = here.index(own)
        self._own_relays = [_relay(own, host) for host in hosts if host is not here]
        # In each batch, the member at index i is one whose relay is this host's member i.
        remote = sorted(set(range(self._size)) - set(here))
        self._batches = [here, *(remote[start : start + len(here)] for start in range(0, len(remote), len(here)))]
        self._relayed = remote[self._local_index :: len(here)]

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        from_here = self._local.exchange([messages[member] for member in self._here], capacity, wait)
        outgoing = [*messages]
        for member in self._here:
            outgoing[member] = bytearray()
        received = [*self._backend.exchange(outgoing, capacity, wait)]
        for member, message in zip(self._here, from_here, strict=True):
            received[member] = message
        return received

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        self._local.all_to_all(self._select(sends, self._here), self._select(receives, self._here), wait)
        remote = [member for batch in self._batches[1:] for member in batch]
        self._between_hosts({m: sends[m] for m in remote}, {m: receives[m] for m in remote}, wait)

    def all_gather(self, parts: Sequence[torch.Tensor], own: int, wait: Wait) -> None:
        self._between_hosts(dict.fromkeys(self._own_relays, parts[own]), {m: parts[m] for m in self._relayed}, wait)
        for batch in self._batches:
            self._local.all_gather(self._select(parts, batch), self._local_index, wait)

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        """Between the root's relays, the number that have the data doubles in each step."""
        if self._backend.traits.slow == "all_to_all":
            self._backend.broadcast(buffer, root, wait)
            return
        relays, have = [root, *(_relay(root, host) for host in self._hosts if root not in host)], 1
        while have < len(relays):
            pairs = [*zip(relays, relays[have : 2 * have], strict=False)]
            self._between_hosts(
                {receiver: buffer for sender, receiver in pairs if sender == self._own},
                {sender: buffer for sender, receiver in pairs if receiver == self._own},
                wait,
            )
            have *= 2
        self._local.broadcast(buffer, self._here.index(_relay(root, self._here)), wait)

    def reduce_slices(self, slicing: Slicing, reducer: Reducer, wait: Wait) -> None:
        if reducer.partial_dtype is None:
            super().reduce_slices(slicing, reducer, wait)
            return
        slices, own, out, parts = slicing
        lengths = [slices[member].numel() for member in (own, *self._relayed)] + [out.numel()] * len(self._own_relays)
        scratch = reducer.scratch(sum(lengths) * reducer.partial_dtype.itemsize).view(reducer.partial_dtype)
        from_here, *rest = scratch.split_with_sizes(lengths)
        to_relay, from_relays = rest[: len(self._relayed)], rest[len(self._relayed) :]
        kernel = kernel_for(slices[own].dtype, reducer.op.replace("mean", "sum"), is_partial=True)
        # This member may have nothing to relay in the last batch.
        for batch, partial in zip(self._batches, [from_here, *to_relay, from_here[:0]], strict=False):
            self._local.reduce_scatter(self._select(slices, batch), partial, kernel, wait)
        self._between_hosts(
            dict(zip(self._relayed, map(as_bytes, to_relay), strict=True)),
            dict(zip(self._own_relays, map(as_bytes, from_relays), strict=True)),
            wait,
        )
        # In the same order on every host, since members that have the same slice must get the same bits.
        from_relays.insert(self._hosts.index(self._here), from_here)
        reducer.reduce_partials(from_relays, out)
        if parts:
            self.all_gather([*map(as_bytes, parts)], own, wait)

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        self._backend.all_reduce(buffer, op, wait)

    def close(self, *, broken: bool) -> None:
        self._local.close(broken=broken)

    def _select(self, tensors: Sequence[torch.Tensor], batch: Sequence[int]) -> list[torch.Tensor]:
        """One for each member on this host."""
        return [tensors[member] for member in batch] + [tensors[0][:0]] * (len(self._here) - len(batch))

    def _between_hosts(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor], wait: Wait
    ) -> None:
        members = range(self._size)
        self._backend.all_to_all(
            [sends.get(m, EMPTY) for m in members], [receives.get(m, EMPTY) for m in members], wait
        )


def _relay(member: int, host: Sequence[int]) -> int:
    """The host's members take the other members in turn."""
    return member if member in host else host[(member - bisect(host, member)) % len(host)]
