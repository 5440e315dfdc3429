"""Which ranks share this rank's host, and which share its local rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._errors import NotInitializedError
from .launcher import Launch


@dataclass(frozen=True)
class Topology:
    local_rank: int
    # None where it cannot be known without `init`.
    local_ranks: tuple[int, ...] | None
    cross_ranks: tuple[int, ...] | None
    is_homogeneous: bool = field(default=True, compare=False)  # False if `init` has found hosts of different sizes

    @classmethod
    def of_one_host(cls, rank: int, size: int) -> Topology:
        return cls(rank, tuple(range(size)), (rank,))

    @classmethod
    def gathered(
        cls, rank: int, host_ids: Sequence[str], stated: Sequence[int | None], of_other_job: Sequence[bool]
    ) -> Topology:
        """From each rank's host, the local rank that its launcher gave it, and whether that describes another job."""
        claims = Counter(zip(host_ids, stated, strict=True))
        latest: dict[str, dict[int, int]] = {}
        places = []  # for each rank: its local rank, and its host's ranks by local rank
        for peer, (host_id, local_rank) in enumerate(zip(host_ids, stated, strict=True)):
            if of_other_job[peer] and claims[host_id, local_rank] > 1:  # siblings have inherited their parent's
                local_rank = None
            # Two torchrun agents on one machine both count from 0. They are two hosts, as they are to torch.
            if host_id not in latest or local_rank in latest[host_id]:
                latest[host_id] = {}
            host = latest[host_id]
            if local_rank is None:
                local_rank = max(host) + 1 if len(host) in host else len(host)
            host[local_rank] = peer
            places.append((local_rank, host))
        own, host = places[rank]
        cross = tuple(peer for peer, (local_rank, _) in enumerate(places) if local_rank == own)
        is_homogeneous = all(len(other) == len(host) for _, other in places)
        return cls(own, tuple(host[local_rank] for local_rank in sorted(host)), cross, is_homogeneous)

    @classmethod
    def inferred(cls, launch: Launch, rank: int, size: int) -> Topology:
        """What can be known without communicating, for a world that the program has started."""
        local_rank = launch.local_rank if launch.local_rank is not None and launch.size > 1 else rank
        local_size = launch.local_size if (launch.rank, launch.size) == (rank, size) else None
        if size == 1 or (local_rank == rank and local_size == size):
            return cls(local_rank, tuple(range(size)), (rank,))
        first = rank - local_rank
        if launch.launcher == "torchrun" and local_size and 0 <= first <= rank < first + local_size <= size:
            return cls(local_rank, tuple(range(first, first + local_size)), None)  # it numbers ranks host by host
        return cls(local_rank, None, None)

    def local(self, what: str) -> tuple[int, ...]:
        return _require(self.local_ranks, what)

    def cross(self, what: str) -> tuple[int, ...]:
        return _require(self.cross_ranks, what)


def _require(ranks: tuple[int, ...] | None, what: str) -> tuple[int, ...]:
    if ranks is None:
        raise NotInitializedError(
            f"{what} needs to know which host each rank is on, and here only init can find that out. "
            "Call rankgroup.init() on every rank, after init_process_group."
        )
    return ranks
