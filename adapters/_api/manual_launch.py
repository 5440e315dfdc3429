"""The `rank`, `world_size` and `address` of `init`, which describe a job that no launcher has started."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from .._arguments import MAX_RANKS, as_integer
from ..torch.bootstrap import Address
from ..torch.store import TorchStore

EXAMPLE = "init(rank=..., world_size=..., address='host:port')"


@dataclass(frozen=True)
class ManualLaunch:
    rank: int
    world_size: int
    address: Address | TorchStore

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
