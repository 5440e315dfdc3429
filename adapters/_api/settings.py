"""The arguments of `init`, checked."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from .._arguments import MAX_RANKS, as_integer, read_flag
from .._communicator import stalls
from .._communicator.ranks import check_range, read_group, read_ranks
from .._errors import InvalidGroupError
from .._transport.backend import Members
from .._waiting import DEFAULT_TIMEOUT, Timeout, to_seconds
from ..torch.bootstrap import Address
from ..torch.store import TorchStore

Api: TypeAlias = Literal["rankgroup", "torch", "horovod", "elastic"]
"""What can start a job: `rankgroup.init`, `init_process_group("rankgroup")`, `hvd.init` and an elastic function."""

overrides: dict[str, Any] = {}
"""From the options of `rankgroup run`, which win over the script's own settings."""


def _environment_allows_shared_memory() -> bool:
    return read_flag(os.environ.get("RANKGROUP_SHARED_MEMORY", "").strip() or True, "RANKGROUP_SHARED_MEMORY")


@dataclass(frozen=True)
class ManualLaunch:
    """A job that no launcher has started."""

    rank: int
    world_size: int
    address: Address | TorchStore
    local_rank: int | None = None
    is_cancelled: Callable[[], bool] | None = None  # whether to stop waiting for the other ranks

    @classmethod
    def read(cls, rank: Any, world_size: Any, address: Any) -> ManualLaunch | None:
        given = {"rank": rank, "world_size": world_size, "address": address}
        missing = [name for name, value in given.items() if value is None]
        if len(missing) == len(given):
            return None
        if missing:
            raise ValueError(f"init: rank, world_size and address go together; pass {' and '.join(missing)} too")
        rank, world_size = _read_integer(rank, "rank"), _read_integer(world_size, "world_size")
        if not 1 <= world_size <= MAX_RANKS:
            raise ValueError(f"init: world_size must be from 1 to {MAX_RANKS}, got {world_size}")
        if not 0 <= rank < world_size:
            raise ValueError(f"init: rank must be from 0 to {world_size - 1} for world_size={world_size}, got {rank}")
        return cls(rank, world_size, address if isinstance(address, TorchStore) else _read_address(address))


@dataclass(frozen=True)
class Settings:
    groups: tuple[Members, ...] | None = None
    timeout: float = DEFAULT_TIMEOUT
    checks: bool | Literal["strict"] = True
    allow_pickle: bool = True
    job_ranks: tuple[int, ...] | None = None
    manual: ManualLaunch | None = None
    shared_memory: bool = field(default_factory=_environment_allows_shared_memory)
    observes: bool = False  # whether `dist.*` calls on the CPU go to the stock backend too
    warn_after: float = field(default_factory=stalls.read_patience, compare=False)
    started_by: Api = "rankgroup"
    is_timeout_given: bool = field(default=False, compare=False)  # Horovod's operations have no default deadline

    @classmethod
    def read(
        cls,
        groups: Any,
        timeout: Timeout | None,
        checks: Any,
        allow_pickle: Any,
        job_ranks: Any,
        manual: ManualLaunch | None,
        shared_memory: Any,
    ) -> Settings:
        return cls(
            None if groups is None else _read_groups(groups),
            cls.timeout if timeout is None else to_seconds(timeout),
            _read_checks(checks),
            read_flag(allow_pickle, "allow_pickle"),
            None if job_ranks is None else read_ranks(job_ranks, "job_ranks"),
            manual,
            read_flag(shared_memory, "shared_memory") and _environment_allows_shared_memory(),
            is_timeout_given=timeout is not None and timeout is not DEFAULT_TIMEOUT,  # a program's 600.0 is its own
        )

    def overridden(self) -> Settings:
        return replace(self, **overrides)

    def shared(self, size: int) -> dict[str, str]:
        """What all ranks must agree on."""
        return {
            "groups": str(None if self.groups is None else [list(members) for members in self.groups]),
            "checks": str(self.checks),
            "job_ranks": str(list(self.job_ranks or range(size))),
        }

    def check_against(self, size: int) -> None:
        for members in self.groups or ():
            check_range(members, size)
        if self.job_ranks is not None and len(self.job_ranks) != size:
            raise InvalidGroupError(f"job_ranks needs one id for each of {size} ranks, got {len(self.job_ranks)}")

    def name(self, ranks: Sequence[int]) -> str:
        """A group's name. Users keep these in logs, so the formula must never change."""
        if self.job_ranks is not None:
            check_range(tuple(ranks), len(self.job_ranks))
            ranks = [self.job_ranks[rank] for rank in ranks]
        return "rg-" + hashlib.sha256(",".join(map(str, ranks)).encode()).hexdigest()[:16]


def _read_checks(checks: Any) -> bool | Literal["strict"]:
    if isinstance(checks, str) and checks.strip().lower() == "strict":
        return "strict"
    return read_flag(checks, "checks", "True, False or 'strict'")


def _read_groups(groups: Any) -> tuple[Members, ...]:
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise InvalidGroupError(f"groups must be a list of groups, such as [[0, 2], [1, 3]], got {groups!r}")
    listed = (read_group(group, None) for group in groups if group is not None)
    return tuple(sorted({tuple(sorted(ranks)) for ranks in listed if ranks is not None}))


def _read_integer(value: Any, what: str) -> int:
    """A string of digits counts, since these often come from the environment or the command line."""
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else as_integer(value)
    if number is None:
        raise TypeError(f"init: {what} must be an integer, got {value!r}")
    return number


def _read_address(address: Any) -> Address:
    problem = (
        "init: address must be 'host:port', where rank 0 will listen on a port from 1 to 65535, "
        f"or a torch.distributed Store; got {address!r}"
    )
    if not isinstance(address, str):
        raise TypeError(problem)
    text = ":".join(part.strip() for part in address.split(":"))
    try:
        url = urlsplit(text if "://" in text else f"tcp://{text}")
        host, port = url.hostname, url.port
    except ValueError:
        raise ValueError(problem) from None
    if not (host and port) or " " in host or url.scheme != "tcp" or url.path.strip("/") or url.query or url.username:
        raise ValueError(problem)
    return Address(host, port, "the address argument")
