"""What a backend implements to start a job and to create groups, and the backend of a job of one process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch

from .._waiting import Wait
from .interface import DeviceTransport, Transport
from .link import Link

Members: TypeAlias = tuple[int, ...]
"""World ranks in ascending order. Groups that list the same ranks in different orders have equal members."""


class Bootstrap(ABC):
    """How the ranks first exchange a few bytes, before there is a store or a group."""

    rank: int
    size: int

    @abstractmethod
    def all_gather(self, mine: bytes, wait: Wait) -> list[bytes]: ...

    def absent(self) -> Sequence[int]:
        """The ranks that `all_gather` is waiting for, where that can be known."""
        return ()

    @abstractmethod
    def close(self, wait: Wait) -> None: ...


@dataclass(frozen=True)
class GroupSpec:
    """A group that all of its members have agreed to create."""

    members: Members
    name: str
    generation: str  # random, and different each time that a group with this name is created
    has_native: bool  # whether the program can ask for `Group.native`
    is_replacement: bool  # of a broken one, by `Group.recover`


class NativeGroup:
    """The backend's own group object, which `Group.native` returns. Our traffic never mixes with the program's on it.

    This base class is for an object that needs no clean-up.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group

    def get(self) -> Any:
        """It must not need the peers, since one member may read `native` alone."""
        return self._group

    def abort(self, *, has_lost_a_member: bool) -> None:
        """Make the program's own calls on it fail, on all members, if the backend can do that."""

    def close(self) -> None:
        pass


@dataclass(eq=False, slots=True)
class Connection:
    """What has been created for one generation of a communicator."""

    spec: GroupSpec
    transport: Transport
    native: NativeGroup
    store_keys: Collection[str] = ()  # those that the backend has written on this rank; `free` deletes them

    # Added once the backend has created the above, if the members use shared memory.
    shared_memory: Transport | None = None  # a group's; it carries CPU data in place of `transport`
    link: Link | None = None  # a pair's
    obstacle_to_sharing: str = ""  # why this rank does not let them

    # Added by the first call that has accelerator data, if the members have NCCL.
    nccl: DeviceTransport | None = None
    has_tried_nccl: bool = False

    def close_additions(self, *, broken: bool) -> None:
        """Close all that is not the backend's."""
        shared_memory, link, nccl = self.shared_memory, self.link, self.nccl
        self.shared_memory = self.link = self.nccl = None
        if shared_memory:
            shared_memory.close(broken=True)
        if link:
            link.close()
        if nccl:
            nccl.close(broken=broken)

    def close(self, *, broken: bool) -> None:
        self.close_additions(broken=broken)
        self.native.close()
        self.transport.close(broken=broken)


class Backend(ABC):
    name: ClassVar[str]

    creates_in_order: ClassVar[bool] = False
    """Whether all ranks must create and close overlapping groups in the same order."""

    creates_on_all_ranks: ClassVar[bool] = False
    """Whether non-members must also take part in creating and closing every group."""

    rank: int
    size: int

    fixed_groups: Sequence[Members] | None = None
    """The only groups that can be created, if the backend has such a limit."""

    fallback: Backend | None = None
    """For a backend without send and recv: the one that creates pairs, and groups outside `fixed_groups`."""

    subgroup_warning: str | None = None

    staging_reason: ClassVar[str | None] = None
    """For a backend that stages all accelerator data through the host: why, and how to avoid it."""

    def descriptors_needed(self, group_size: int) -> int:
        """An upper bound on the file descriptors that `create_group` opens."""
        return 0

    @abstractmethod
    def create_group(self, spec: GroupSpec, seconds: float) -> Connection:
        """Called only once every member is known to be present, since it cannot be cancelled."""

    @abstractmethod
    def close(self) -> None:
        """Stop what this object started, and nothing that it borrowed."""


class GroupInfo(NamedTuple):
    """What a backend can tell about a native group that the program has passed in."""

    ranks: Sequence[int] | None  # None if this process is not a member
    alive: bool
    world: tuple[int, int] | None = None  # this process's rank, and the size, in the world that `ranks` refer to


class SingleTransport(Transport):
    """With no peers, every collective is already complete."""

    def exchange(self, messages: Sequence[bytearray], capacity: int, wait: Wait) -> Sequence[memoryview]:
        return [memoryview(b"")]

    def all_to_all(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], wait: Wait) -> None:
        pass

    def broadcast(self, buffer: torch.Tensor, root: int, wait: Wait) -> None:
        pass

    def all_reduce(self, buffer: torch.Tensor, op: str, wait: Wait) -> None:
        pass

    def close(self, *, broken: bool) -> None:
        pass


class SingleBackend(Backend):
    name = "single"
    rank = 0
    size = 1

    def create_group(self, spec: GroupSpec, seconds: float) -> Connection:
        return Connection(spec, SingleTransport(), NativeGroup())

    def close(self) -> None:
        pass
