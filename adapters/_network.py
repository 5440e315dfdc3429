"""Which ranks share a host, and by which address the others reach it."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from ._signals import reraise_if_from_handler

LOOPBACK = "127.0.0.1"
EVERYWHERE = ""

_TO_CONNECT = 5.0


def listen(address: str, port: int = 0) -> socket.socket:
    is_dual = address == EVERYWHERE and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual)


def addresses_reached(listener: socket.socket) -> set[str]:
    """This host's addresses at which the waiting connections have arrived. Behind NAT, their senders know others."""
    addresses = set()
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            with listener.accept()[0] as connection:
                addresses.add(connection.getsockname()[0].removeprefix("::ffff:"))
    return addresses


def host_identity() -> str:
    """Equal between processes that share a loopback interface. Host names alone repeat between containers."""
    parts = [socket.gethostname()]
    try:
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    except OSError as error:
        reraise_if_from_handler(error)
    return " ".join(parts)


def own_addresses(known: str | None) -> list[str]:
    """Addresses at which other hosts may reach this one, best first. `known` is one that the user has given."""
    outward = [address for address in _interfaces() if not _is_loopback(address)]
    for_nccl = filter(is_chosen_for_nccl, outward)
    return list(dict.fromkeys(filter(None, [*for_nccl, known, socket.gethostname(), *outward])))


def is_chosen_for_nccl(address: str) -> bool:
    """Whether `NCCL_SOCKET_IFNAME` selects its interface. It lists prefixes, or after = names; ^ negates it."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "").strip()
    names = tuple(filter(None, map(str.strip, setting.lstrip("^=").split(","))))
    if not names or (interface := interface_of(address)) is None:
        return False
    is_listed = interface in names if "=" in setting[:2] else interface.startswith(names)
    return is_listed != setting.startswith("^")


def find_route(names: Sequence[str], port: int) -> tuple[str, str] | None:
    """The first of another host's addresses that accepts a connection, and the local address of that connection."""
    own = _interfaces()
    # Try this host's own addresses last, since a container bridge has the same address on every host.
    # They must still be tried, since containers with different host names may share one host's network.
    for is_own in (False, True):
        for address in (each for name in names for each in _resolve(name)):
            if (address in own) == is_own and not _is_loopback(address):
                try:
                    with socket.create_connection((address, port), _TO_CONNECT) as link:
                        return address, link.getsockname()[0]
                except OSError as error:
                    reraise_if_from_handler(error)
    return None


def has_outward_name() -> bool:
    """Whether this host's name resolves to a non-loopback address. On Debian it often does not."""
    return not all(map(_is_loopback, _resolve(socket.gethostname())[:1]))


def names_loopback(host: str) -> bool:
    """The name is not resolved: Debian maps a host's own name to loopback, though others reach it by that name."""
    return host.lower() in ("localhost", LOOPBACK, "::1")


def names_this_host(host: str) -> bool:
    return any(_is_loopback(address) or address in _interfaces() for address in _resolve(host))


def interface_of(address: str) -> str | None:
    return _interfaces().get(address)


def _interfaces() -> dict[str, str]:
    """The network interfaces' names, by address. Link-local IPv6 addresses are left out, since they need a scope."""
    import psutil

    return {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address
    }


def _resolve(name: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except OSError as error:
        reraise_if_from_handler(error)
        return []


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
