"""The `Adapter`s of a job. Each is registered with torch.distributed from its first use until `free` or `shutdown`."""

from __future__ import annotations

from collections.abc import Callable

import torch.distributed as dist

from .._concurrency.locks import RLock
from .._errors.classes import BackendUnavailableError
from .._transport.backend import Members
from . import private
from .process_group import NAME, Adapter, Api, register_name


class Registry:
    def __init__(self, rank: int, world: Members, name: Callable[[Members], str]) -> None:
        self._rank, self._world, self._name = rank, world, name
        self._adapters: dict[Members, Adapter] = {}
        self._lock = RLock()

    def get(self, members: Members, api: Api) -> Adapter:
        register_name()
        with self._lock:
            if not dist.is_initialized():  # without a default group, dist.get_rank(group) raises
                private.set_default_group(self._adapter(self._world, api))
            if (dist.get_rank(), dist.get_world_size()) != (self._rank, len(self._world)):
                raise BackendUnavailableError(
                    f"as_process_group: this process is rank {self._rank} of {len(self._world)}, but in "
                    f"torch.distributed's world it is rank {dist.get_rank()} of {dist.get_world_size()}. "
                    "Number both alike, or leave out init_process_group."
                )
            return self._adapter(members, api)

    def drop(self, members: Members) -> None:
        with self._lock:
            if members in self._adapters:
                private.remove_from_world(self._adapters.pop(members))

    def clear(self) -> None:
        for members in list(self._adapters):
            self.drop(members)

    def _adapter(self, members: Members, api: Api) -> Adapter:
        if members not in self._adapters or not private.is_registered(self._adapters[members]):
            name = private.unused_name(self._name(members))
            for_messages = "" if members == self._world else self._name(members)
            self._adapters[members] = Adapter(members, self._rank, name, api, "", for_messages)
            private.add_to_world(self._adapters[members], dist.HashStore(), members, name, NAME)
        return self._adapters[members]
