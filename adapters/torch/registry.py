"""Making a job's `Adapter`s. Those of `as_process_group` are registered with torch until `free` or `shutdown`."""

from __future__ import annotations

import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch.distributed as dist

from .._errors import BackendUnavailableError
from .._locks import RLock
from .._transport.backend import Members
from . import private
from .process_group import NAME, Adapter, Api, Identity
from .store import set_timeout

DEFAULT_TIMEOUT: timedelta = dist.constants.default_pg_timeout
"""What torch passes for a group if the program has given none."""


def register_backend(create: Callable[[Any], Adapter]) -> None:
    """`create` gets torch's description of a new group."""
    dist.Backend.register_backend(NAME, lambda request, _: create(request), extended_api=True, devices=["cpu", "cuda"])


class Registry:
    def __init__(self, rank: int, world: Members, name: Callable[[Members], str], connect: Callable[[], Any]) -> None:
        self._rank, self._world, self._name, self._connect = rank, world, name, connect
        self._adapters: dict[Members, Adapter] = {}
        self._created: Counter[Members] = Counter()
        self._lock = RLock()

    def get(self, members: Members, api: Api) -> Adapter:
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

    def new_identity(self, ranks: Sequence[int], name: str) -> Identity:
        """For a group that torch creates. Its name may differ between members, so the groups are numbered instead."""
        ranks = tuple(map(operator.index, ranks))  # they may be NumPy's
        with self._lock:
            self._created[members := tuple(sorted(ranks))] += 1
            context = f"group{self._created[members]}"
        # A pair of ranks may be in groups with different members, so its context has to name those too.
        for_messages = f"{context}-of-{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
        return Identity(ranks, self._rank, name, context, for_messages)

    def store_for(self, identity: Identity) -> dist.Store:
        return dist.PrefixStore(f"groups/{self._name(tuple(sorted(identity.ranks)))}/{identity.context}", self._store)

    def drop(self, members: Members) -> None:
        with self._lock:
            if members in self._adapters:
                private.remove_from_world(self._adapters.pop(members))

    def clear(self) -> None:
        for members in list(self._adapters):
            self.drop(members)
        vars(self).pop("_store", None)

    @cached_property
    def _store(self) -> Any:
        """On a connection of its own, which the program's blocking reads may hold up."""
        store = self._connect()
        set_timeout(store, DEFAULT_TIMEOUT)
        return store

    def _adapter(self, members: Members, api: Api) -> Adapter:
        if members not in self._adapters or not private.is_registered(self._adapters[members]):
            name = private.unused_name(self._name(members))
            identity = Identity(members, self._rank, name, "", "" if members == self._world else self._name(members))
            self._adapters[members] = Adapter(identity, api, store := self.store_for(identity), None)
            private.add_to_world(self._adapters[members], store, members, name, NAME)
        return self._adapters[members]
