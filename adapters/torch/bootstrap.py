"""Bootstrapping through a store: the program's, torchrun's, or one that rank 0 opens at a known address."""

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from .. import _network, _process
from .._errors import BackendUnavailableError, PeerTimeoutError
from .._membership.agreement import Rendezvous, disagreement
from .._membership.launcher import SUPERVISOR, Launch, is_supervised
from .._signals import reraise_if_from_handler
from .._transport.backend import Bootstrap
from .._waiting import Wait, polled
from . import store

_DEFAULT_PORT = "29500"
_LONGEST_SLEEP = 0.05


class Address(NamedTuple):
    host: str
    port: int
    source: str  # where the user gave it, for error messages


class StoreBootstrap(Bootstrap):
    def __init__(self, client: dist.Store, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._store: store.Client = dist.PrefixStore("rankgroup-init", client)
        self._rendezvous = Rendezvous("world", range(size), rank, metadata=str(size))
        self._rounds = 0

    def all_gather(self, mine: bytes, wait: Wait) -> list[bytes]:
        if self._rounds == 0:
            wait(polled(lambda: self._rendezvous.advance(self._store), longest_sleep=_LONGEST_SLEEP))
            self._check_sizes(wait)
        self._rounds += 1
        keys = [f"{self._rendezvous.key}/round{self._rounds}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], mine.decode())
        wait(polled(lambda: self._store.check(keys), longest_sleep=_LONGEST_SLEEP))
        return list(self._store.multi_get(keys))

    def absent(self) -> Sequence[int]:
        return self._rendezvous.absent(self._store)

    def close(self, wait: Wait) -> None:
        # Rank 0 may be the host, so it leaves last.
        left = f"{self._rendezvous.key}/left"
        self._store.add(left, 1)
        if self.rank == 0:
            wait(polled(lambda: self._store.add(left, 0) == len(self._rendezvous.metadata)))
        del self._store

    def _check_sizes(self, wait: Wait) -> None:
        """Rank 0's size decides who is in the rendezvous. A rank beyond it may still see the decision."""
        if error := disagreement("world_size", {**self._rendezvous.metadata, self.rank: str(self.size)}):
            if self.rank in self._rendezvous.metadata:
                self.close(wait)
            raise error


def from_running_world() -> Bootstrap:
    return StoreBootstrap(store.connect_to_running_world(), dist.get_rank(), dist.get_world_size())


def from_environment(launch: Launch, seconds: float, wait: Wait) -> Bootstrap:
    if launch.size == 1:
        return StoreBootstrap(store.in_memory(), 0, 1)
    address = supervisors_address() if is_supervised(launch) else _master_address()
    if _has_launchers_store():
        return StoreBootstrap(connect(address, seconds, wait), launch.rank, launch.size)
    return from_address(address, launch, seconds, wait)


def from_address(address: Address | dist.Store, launch: Launch, seconds: float, wait: Wait) -> Bootstrap:
    if not isinstance(address, Address):
        return StoreBootstrap(address, launch.rank, launch.size)
    if _network.names_loopback(address.host):
        address = address._replace(host=_network.LOOPBACK)
    client = _serve(address, launch.size) if launch.rank == 0 else connect(address, seconds, wait)
    return StoreBootstrap(client, launch.rank, launch.size)


def open_on_loopback(
    launched: Mapping[str, str] | None, host: str, port: int, rank: int, size: int, timeout: timedelta
) -> dist.Store | None:
    """The store for `init_process_group` in a job on one host. None leaves it to torch, which listens everywhere.

    `launched` is the variables of a launcher that says that the job is on one host. The script may have chosen another
    name for this host, or a port of its own. Without those, only a job whose address is loopback is known to be one.
    """
    if launched and _has_launchers_store() and str(port) == launched["MASTER_PORT"]:
        return dist.TCPStore(launched["MASTER_ADDR"], port, size, False, timeout)
    if launched:
        is_on_this_host = size <= int(launched["WORLD_SIZE"]) and _network.names_this_host(host)
    else:
        is_on_this_host = _network.names_loopback(host) and port != 0 and not _has_launchers_store()
    if dist.is_initialized() or not is_on_this_host:
        return None
    server = None
    if rank == 0:
        with contextlib.suppress(OSError):  # if an earlier store of this process has the port, torch shares that
            server = store.serve(_network.listen(_network.LOOPBACK, port))
    opened = dist.TCPStore(_network.LOOPBACK, port, size, rank == 0, timeout, multi_tenant=True)
    del server  # `opened` now keeps it alive
    return opened


def supervisors_address() -> Address:
    host, port, _ = os.environ[SUPERVISOR].split(maxsplit=2)
    return Address(host, int(port), "the link to the supervisor on rank 0's host")


def _has_launchers_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _master_address() -> Address:
    host, port = os.environ.get("MASTER_ADDR", "").strip(), os.environ.get("MASTER_PORT", _DEFAULT_PORT).strip()
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise BackendUnavailableError(
            f"init: the torch backend cannot find rank 0 from MASTER_ADDR={host!r} and MASTER_PORT={port!r}. "
            "Set them to rank 0's host and a free port, or start the job with torchrun."
        )
    return Address(host, int(port), "MASTER_ADDR and MASTER_PORT")


def _serve(address: Address, size: int) -> dist.Store:
    if shortage := _process.reserve_descriptors(size + 16, f"a job of {size} ranks"):
        raise BackendUnavailableError(f"init: rank 0 {shortage}.")
    try:
        local = _network.LOOPBACK if address.host == _network.LOOPBACK else _network.EVERYWHERE
        return store.serve(_network.listen(local, address.port))
    except OSError as error:
        raise BackendUnavailableError(
            f"init: rank 0 cannot listen on port {address.port} ({error.strerror}). "
            f"Choose a free port in {address.source}, and check that only one process has rank 0."
        ) from error


def connect(address: Address, seconds: float, wait: Wait) -> store.Client:
    """Wait for the server first: TCPStore's own retries are noisy, deaf to Ctrl-C, and overrun the timeout."""
    host, port, source = address
    refusal = ""

    def is_listening() -> bool:
        nonlocal refusal
        try:
            socket.create_connection((host, port), timeout=1).close()
        except OSError as error:
            reraise_if_from_handler(error)
            refusal = error.strerror or str(error)
            return False
        return True

    try:
        wait(polled(is_listening, longest_sleep=0.25))
    except PeerTimeoutError:
        raise PeerTimeoutError(
            f"init timed out after {seconds:g} s, waiting for rank 0 to listen at {host}:{port} ({refusal}). "
            f"Check {source}, have every rank call init, or raise the timeout.",
            missing=[0],
        ) from None
    return store.connect(host, port, seconds)
