"""Which of this host's addresses the other hosts are offered first."""

import pytest

from rankgroup import _network

INTERFACES = {"127.0.0.1": "lo", "10.0.0.1": "eth0", "10.1.0.1": "ib0", "10.2.0.1": "ib01"}


@pytest.mark.parametrize(
    ("setting", "first"),
    [
        ("", ["given"]),
        ("ib", ["10.1.0.1", "10.2.0.1", "given"]),
        (" bond, ib01 ", ["10.2.0.1", "given"]),
        ("=ib0", ["10.1.0.1", "given"]),
        ("^eth,lo", ["10.1.0.1", "10.2.0.1", "given"]),
        ("^=ib0", ["10.0.0.1", "10.2.0.1", "given"]),
    ],
)
def test_those_that_the_user_has_chosen_for_nccl(setting, first, monkeypatch):
    monkeypatch.setattr(_network, "_interfaces", lambda: INTERFACES)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    assert _network.own_addresses("given")[: len(first)] == first
