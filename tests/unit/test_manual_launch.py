"""The `rank`, `world_size` and `address` of `init`."""

import socket

import numpy as np
import pytest
import torch.distributed as dist

import rankgroup as rg
from rankgroup._api.settings import ManualLaunch

GOOD = {"rank": 0, "world_size": 2, "address": "127.0.0.1:1"}


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"address": None}, ValueError, "pass address too"),
        ({"rank": None, "world_size": None}, ValueError, "pass rank and world_size too"),
        ({"rank": 2}, ValueError, "rank must be from 0 to 1"),
        ({"rank": -1}, ValueError, "rank must be from 0 to 1"),
        ({"world_size": 0}, ValueError, "world_size must be from 1"),
        ({"world_size": 10**12}, ValueError, "world_size must be from 1"),
        ({"rank": True}, TypeError, "rank must be an integer"),
        ({"world_size": 2.0}, TypeError, "world_size must be an integer"),
        ({"address": 29500}, TypeError, "'host:port'"),
        *(
            ({"address": text}, ValueError, "'host:port'")
            for text in (
                "",
                "localhost",
                ":29500",
                "localhost:0",
                "localhost:65536",
                "localhost:http",
                "env://",
                "::1:80",
            )
        ),
        ({"backend": "mpi"}, rg.BackendUnavailableError, "on the torch backend, not on mpi"),
        ({"backend": "single"}, rg.BackendUnavailableError, "not on single"),
    ],
)
def test_a_partial_or_impossible_set_raises_at_once(changes, kind, message):
    with pytest.raises(kind, match=message):
        rg.init(**GOOD | changes)
    assert not rg.is_initialized()


@pytest.mark.parametrize(
    ("text", "host"), [("node-a:80", "node-a"), (" TCP://Node-A : 80/\n", "node-a"), ("[::1]:80", "::1")]
)
def test_addresses_as_people_write_them(text, host):
    read = ManualLaunch.read(" 1", np.int64(2), text)
    assert (read.rank, read.world_size, *read.address[:2]) == (1, 2, host, 80)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(rg.BackendUnavailableError, match=f"port {port} .*only one process has rank 0"):
            rg.init(rank=0, world_size=2, address=f"localhost:{port}")


def test_init_again_with_the_same_arguments_does_nothing():
    store = dist.HashStore()
    try:
        for _ in range(2):
            rg.init(rank=0, world_size=1, address=store)
        assert (rg.backend(), rg.all_reduce(3), rg.local_size()) == ("torch", 3, 1)
        with pytest.raises(rg.AlreadyInitializedError):
            rg.init(rank=0, world_size=2, address=store)
    finally:
        rg.shutdown()


def test_the_timeout_of_a_given_store_is_left_alone():
    store = dist.HashStore()
    before = store.timeout
    rg.init(rank=0, world_size=1, address=store, timeout=3)
    rg.shutdown()
    assert store.timeout == before
