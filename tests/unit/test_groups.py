"""Groups, meshes and errors as values, in a process that has joined nothing."""

import pickle

import pytest

import rankgroup as rg

from ..matrix import ROOT


def test_groups_are_values():
    group = rg.Group([2, 0])
    assert group == rg.Group((2, 0)) == rg.Group(group) != rg.Group([0, 2])
    assert len({group, rg.Group((2, 0)), rg.Group({2, 0})}) == 2
    assert (repr(group), list(group), len(group), 2 in group) == ("Group([2, 0])", [2, 0], 2, True)
    assert rg.Group(None) == rg.Group([0])
    with pytest.raises(AttributeError):
        group.ranks = (1,)


def test_stored_groups_and_meshes_open():
    # The stored form. These bytes must load in every release.
    group = b"crankgroup\nGroup\np0\n((I2\nI0\ntp1\ntp2\nRp3\n."
    mesh = b"crankgroup\nMesh\np0\n((dp1\nVdp\np2\nI2\ns(I3\nI1\ntp3\ntp4\nRp5\n."
    for stored, value in ((group, rg.Group([2, 0])), (mesh, rg.Mesh({"dp": 2}, [3, 1]))):
        assert pickle.loads(stored) == value
        assert pickle.dumps(value, protocol=0) == stored


def test_a_stored_layout_opens():
    stored = (
        b"\x80\x02crankgroup\nLayout\nq\x00]q\x01]q\x02(]q\x03K\x00a]q\x04K\x01aeacrankgroup\nPartia"
        b"l\nq\x05)\x81q\x06crankgroup\nShard\nq\x07)\x81q\x08}q\t(X\x03\x00\x00\x00dimq\nK\x01X\x05\x00\x00\x00sizesq\x0bK"
        b"\x02K\x05\x86q\x0cubcrankgroup\nReplicate\nq\r)\x81q\x0e\x87q\x0f\x86q\x10Rq\x11."
    )
    assert pickle.loads(stored) == rg.Layout([[[0], [1]]], [rg.Partial(), rg.Shard(1, [2, 5]), rg.Replicate()])


@pytest.mark.parametrize("ranks", [[], [1, 1], [-1], [0.0], [True], "0", 3, -100], ids=repr)
def test_bad_ranks(ranks):
    with pytest.raises(rg.InvalidGroupError):
        rg.Group(ranks)


def test_a_mesh_is_row_major():
    groups = rg.Mesh({"pp": 2, "dp": 1, "tp": 3}).groups()
    assert [list(group) for group in groups] == [[0, 3], [1, 4], [2, 5], *[[n] for n in range(6)], [0, 1, 2], [3, 4, 5]]
    assert rg.Mesh({"a": -1, "b": 2}, [7, 5, 3, 1]).groups() == [rg.Group(r) for r in ([7, 3], [5, 1], [7, 5], [3, 1])]
    with pytest.raises(rg.InvalidGroupError, match=r"axes \['a'\]"):
        rg.Mesh({"a": 1})["b"]


@pytest.mark.parametrize("shape", [{}, {"a": 0}, {"a": -2}, {"a": 2.0}, {"a": -1, "b": -1}, {"a": 3}, {0: 4}, [2, 2]])
def test_bad_meshes(shape):
    with pytest.raises(rg.InvalidGroupError):
        rg.Mesh(shape, range(4))


def test_errors_derive_from_ours_and_from_pythons():
    bases = {
        RuntimeError: "NotInitialized AlreadyInitialized BackendUnavailable Mismatch PeerFailed GroupBroken",
        ValueError: "InvalidGroup",
        rg.InvalidGroupError: "UndeclaredGroup",
        TimeoutError: "PeerTimeout",
    }
    for base, names in bases.items():
        for name in names.split():
            assert issubclass(getattr(rg, f"{name}Error"), base)
            assert issubclass(getattr(rg, f"{name}Error"), rg.Error)
    timeout = pickle.loads(pickle.dumps(rg.PeerTimeoutError("late", missing=[2])))
    assert (str(timeout), timeout.missing) == ("late", (2,))
    assert pickle.loads(pickle.dumps(rg.PeerFailedError("gone", ranks=[1]))).ranks == (1,)


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_pickles_that_a_release_wrote_open(protocol):
    def load(name):
        return pickle.loads((ROOT / "tests/stored/pickles-0.1.0" / f"{name}-protocol{protocol}.pickle").read_bytes())

    group, mesh, layout = map(load, ["group", "mesh", "layout"])
    assert group.ranks == (2, 0, 5)
    assert (mesh.shape, mesh.ranks) == ({"dp": 2, "tp": 2}, (7, 5, 3, 1))
    assert (layout.ranks, layout.shape) == ((0, 1, 3, 2), (2, 2, 1))
    assert layout.placements == (rg.Partial(), rg.Shard(-1, [2, 5]), rg.Replicate())
