"""The routes across hosts, with ranks that only claim to be on different ones. `tests/hosts` has a real link."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rankgroup as rg
from rankgroup import _network
from rankgroup._transport import shm_transport

from ..internals import LIMITS, communicator_of, with_limits
from ..matrix import NATURAL
from ..oracle import OPS, assert_same, reduced, reducible, sample, tiny_limits
from ..steps import NAMES, Step, run_steps

pytestmark = [pytest.mark.ranks(4, launchers=NATURAL, restart=True), pytest.mark.shared_memory]


@contextlib.contextmanager
def on_hosts(hosts, piece=128):
    """`hosts` has a letter for each rank. With small pieces, even a short slice takes several rounds."""
    for_the_store = SimpleNamespace(**vars(_network) | {"host_identity": lambda: "one"})  # it stays on loopback
    with (
        mock.patch.object(_network, "host_identity", return_value=hosts[rg.rank()]),
        mock.patch("rankgroup._membership.hosts._network", for_the_store),
        mock.patch.object(shm_transport, "_PIECE", piece),
    ):
        rg.shutdown()
        rg.init()
        yield communicator_of(range(4)).connection


def check_every_reduction(op):
    def value(rank):
        return [sample(rank, (count,), dtype) for dtype in reducible(op) for count in (3, 250)]

    ranks = [2, 0, 3, 1]
    expected = [reduced(column, op) for column in zip(*map(value, ranks), strict=True)]
    assert_same(rg.all_reduce(value(rg.rank()), op, group=ranks), expected)


@pytest.mark.parametrize(
    "hosts", [*(pytest.param(each, marks=pytest.mark.routine_under("torchrun")) for each in ("aabb", "abbb")), "aabc"]
)
def test_results_across_hosts(hosts, placement):
    with on_hosts(hosts) as connection:
        assert connection.shared_memory.traits.shared_memory == "within each host"
        leaves = [(40, torch.int16), (400, torch.float32)]
        for root in (1, 2):
            run_steps([Step(name, [3, 1, 0, 2], root, "sum", leaves, 7, {0, 3}, None, None) for name in NAMES])
        with tiny_limits():
            for op in OPS if placement.launcher.name in ("torchrun", "mpirun") else ["mean"]:
                check_every_reduction(op)
            half = torch.full((500,), 256.0 if rg.rank() == 0 else 1.0, dtype=torch.bfloat16)
            assert rg.all_reduce_(half).unique().tolist() == [260]  # 258 or 256 if a partial sum were rounded
            ordered = torch.full((500,), [1e8, 1.0, -1e8, 1.0][rg.rank()])
            assert rg.all_reduce_(ordered, deterministic=True).unique().tolist() == [1]
            _, scalar = rg.reduce_scatter([torch.ones(500), torch.tensor([1e8, 0.0, -1e8, 1.0][rg.rank()])])
            assert len(set(rg.all_gather(scalar.item()))) == 1
        with pytest.raises(rg.MismatchError):
            rg.all_reduce(torch.ones(1 + (rg.rank() == 1)))


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
def test_a_large_group():
    with on_hosts("abab"), with_limits(max_small_group=2, branches=2):
        leaves = [(40, torch.int16), (400, torch.float32)]
        run_steps([Step(name, [3, 1, 0, 2], 1, "max", leaves, 7, {0, 3}, None, None) for name in NAMES])


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
def test_ranks_that_are_each_alone_on_a_host_use_the_backend():
    with on_hosts("abcd") as connection:
        assert (connection.shared_memory, rg.all_reduce(1)) == (None, 4)


@pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
def test_what_each_rank_sends_to_the_other_host():
    """In all, in multiples of the tensor."""

    def sent_by(call):
        with mock.patch.object(backend, "all_to_all", wraps=backend.all_to_all) as spy:
            call()
        return sum(rg.all_gather(sum(each.nbytes for c in spy.call_args_list for each in c.args[0]))) / x.nbytes

    with on_hosts("aabb", shm_transport._PIECE) as connection:
        backend, x = connection.transport, torch.ones(LIMITS.least_by_host)
        assert sent_by(lambda: rg.all_reduce_(x)) == 2
        assert sent_by(lambda: rg.all_reduce_(x, deterministic=True)) == 3
        assert sent_by(lambda: rg.all_reduce_(x.view(torch.bfloat16))) == 3  # the partial sums are float32
        assert sent_by(lambda: rg.reduce_scatter(x)) == 1
        assert sent_by(lambda: rg.broadcast_(x)) == 1
        assert sent_by(lambda: rg.all_gather(x)) == 4
