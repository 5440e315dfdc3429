"""Which ranks share a host, from what the ranks and their launcher say."""

import pytest

import rankgroup as rg
from rankgroup._membership.hosts import Topology
from rankgroup._membership.launcher import Launch


@pytest.mark.parametrize(
    ("hosts", "stated", "local", "cross"),
    [
        ("aaab", [None] * 4, [(0, 1, 2)] * 3 + [(3,)], [(0, 3), (1,), (2,), (0, 3)]),
        ("abbb", [0, 0, 1, 2], [(0,)] + [(1, 2, 3)] * 3, [(0, 1), (0, 1), (2,), (3,)]),
        ("ababa", [0, 0, 1, 1, 2], [(0, 2, 4), (1, 3)] * 2 + [(0, 2, 4)], [(0, 1), (0, 1), (2, 3), (2, 3), (4,)]),
        ("aaaa", [0, 0, 1, 2], [(0,)] + [(1, 2, 3)] * 3, [(0, 1), (0, 1), (2,), (3,)]),  # two agents on one machine
        ("aa", [1, 0], [(1, 0)] * 2, [(0,), (1,)]),
        ("aa", [1, None], [(0, 1)] * 2, [(0,), (1,)]),
    ],
)
def test_hosts_may_be_uneven_or_interleaved(hosts, stated, local, cross):
    found = [Topology.gathered(rank, hosts, stated, [False] * len(hosts)) for rank in range(len(hosts))]
    assert ([each.local_ranks for each in found], [each.cross_ranks for each in found]) == (local, cross)


@pytest.mark.parametrize(("stated", "expected"), [([0, 0, 0, 0], [0, 1, 0, 1]), ([2, 3, 0, 1], [2, 3, 0, 1])])
def test_an_outer_jobs_local_ranks_count_unless_siblings_share_them(stated, expected):
    found = [Topology.gathered(rank, "aabb", stated, [True] * 4) for rank in range(4)]
    assert [each.local_rank for each in found] == expected
    assert [each.local_ranks for each in found] == [(0, 1), (0, 1), (2, 3), (2, 3)]


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        (Launch("torchrun", 2, 4, 2, 4), Topology(2, (0, 1, 2, 3), (2,))),
        (Launch("torchrun", 2, 4, 1, 3), Topology(1, (1, 2, 3), None)),
        (Launch("mpirun", 2, 4, 1, 3), Topology(1, None, None)),
        (Launch("python"), Topology(2, None, None)),
    ],
)
def test_without_init_nothing_is_guessed(launch, expected):
    assert Topology.inferred(launch, 2, 4) == expected


def test_what_is_unknown_says_to_call_init():
    with pytest.raises(rg.NotInitializedError, match=r"Group.cross\(\) needs .* Call rankgroup.init\(\)"):
        Topology(0, (0,), None).cross("Group.cross()")
