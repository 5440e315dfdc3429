"""Bootstrapping through a store: the program's, torchrun's, or one at MASTER_ADDR."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Sequence

import torch.distributed as dist

from .._concurrency.waiting import Wait, polled
from .._control.rendezvous import Rendezvous
from .._environment.launcher import Launch
from .._environment.signals import reraise_if_from_handler
from .._errors.classes import BackendUnavailableError, PeerTimeoutError
from .._transport.backend import Bootstrap
from . import private, store

_DEFAULT_PORT = "29500"
_LONGEST_SLEEP = 0.05


class StoreBootstrap(Bootstrap):
    def __init__(self, client: dist.Store, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._store = dist.PrefixStore("rankgroup-init", client)
        self._rendezvous = Rendezvous("world", range(size), rank)
        self._rounds = 0

    def all_gather(self, mine: bytes, wait: Wait) -> list[bytes]:
        if self._rounds == 0:
            wait(polled(lambda: self._rendezvous.advance(self._store), longest_sleep=_LONGEST_SLEEP))
        self._rounds += 1
        keys = [f"{self._rendezvous.key}/round{self._rounds}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], mine.decode())
        wait(polled(lambda: self._store.check(keys), longest_sleep=_LONGEST_SLEEP))
        return self._store.multi_get(keys)

    def absent(self) -> Sequence[int]:
        return self._rendezvous.absent(self._store)

    def close(self, wait: Wait) -> None:
        # Rank 0 may be the host, so it leaves last.
        left = f"{self._rendezvous.key}/left"
        self._store.add(left, 1)
        if self.rank == 0:
            wait(polled(lambda: self._store.add(left, 0) == self.size))
        del self._store


def from_running_world() -> Bootstrap:
    return StoreBootstrap(private.connect_to_default_store(), dist.get_rank(), dist.get_world_size())


def from_environment(launch: Launch, seconds: float, wait: Wait) -> Bootstrap:
    if launch.size == 1:
        return StoreBootstrap(store.in_memory(), 0, 1)
    host, port = _master()
    if launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return StoreBootstrap(_serve(host, port), 0, launch.size)
    _await_listener(host, port, seconds, wait)
    return StoreBootstrap(store.connect(host, port, seconds), launch.rank, launch.size)


def _master() -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", _DEFAULT_PORT)
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise BackendUnavailableError(
            f"init: the torch backend cannot find rank 0 from MASTER_ADDR={host!r} and MASTER_PORT={port!r}. "
            "Set them to rank 0's host and a free port, or start the job with torchrun."
        )
    return host, int(port)


def _serve(host: str, port: int) -> dist.Store:
    # Do not resolve the name: Debian maps a host's own name to loopback, though others reach it by that name.
    try:
        loopback = host == "localhost" or ipaddress.ip_address(host) == ipaddress.ip_address(store.LOOPBACK)
    except ValueError:
        loopback = False
    try:
        return store.serve(loopback=loopback, port=port)
    except OSError as error:
        raise BackendUnavailableError(
            f"init: rank 0 cannot listen on port {port} ({error.strerror}). Set MASTER_PORT to a free one."
        ) from error


def _await_listener(host: str, port: int, seconds: float, wait: Wait) -> None:
    """TCPStore's own retries are noisy, deaf to Ctrl-C, and overrun the timeout."""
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
            "Check MASTER_ADDR and MASTER_PORT, have every rank call init, or raise the timeout.",
            missing=[0],
        ) from None
